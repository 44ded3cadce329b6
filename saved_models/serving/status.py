"""Why a request failed, in the terms of both protocols."""

from typing import Self

import tensorflow as tf
from grpc import StatusCode

from jax2tf._base.errors import Error

from ..runtime.engine import EngineError
from ..store.folder import brief

MEMORY_ADVICE = (
    "Send less at once. The server's --max_tensor_memory_in_mb sets what models may use."
)
_MAX_MESSAGE_BYTES = 1024
_CODES = {code.value[0]: code for code in StatusCode}
_HTTP_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.ABORTED: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.CANCELLED: 499,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


class RequestError(Error):
    """A failure that is sent to the client."""

    def __init__(self, code: StatusCode, message: str) -> None:
        cut = message.encode(errors="replace")[:_MAX_MESSAGE_BYTES]
        super().__init__(cut.decode(errors="ignore"))
        self.code, self.http_status = code, _HTTP_STATUS.get(code, 500)

    @classmethod
    def from_tf(cls, error: EngineError | tf.errors.OpError) -> Self:
        """The same failure, without the graph's node names, which tell a client nothing."""
        code, message = _CODES[error.error_code], brief(error)
        if code is StatusCode.RESOURCE_EXHAUSTED:
            # TensorFlow's hint is about an option that neither a client nor a flag can set.
            cause = message.partition(" Hint: ")[0].rstrip(".")
            message = f"{cause}. {MEMORY_ADVICE}"
        return cls(code, message)


class InvalidRequestError(RequestError):
    """The request is malformed, or does not fit the model."""

    def __init__(self, message: str) -> None:
        super().__init__(StatusCode.INVALID_ARGUMENT, message)


class TooLargeError(RequestError):
    """The request can never fit, so unlike one that met a full queue it should not be retried."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            StatusCode.RESOURCE_EXHAUSTED,
            f"{cause}. Send less at once, or raise the server's --max_request_bytes.",
        )
        self.http_status = 413
