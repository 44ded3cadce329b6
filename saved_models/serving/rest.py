"""TF Serving's REST API, as an ASGI application."""

import asyncio
import functools
import re
import zlib
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Executor
from typing import Any
from urllib.parse import unquote

import orjson
import prometheus_client as prometheus
from google.protobuf import json_format
from grpc import StatusCode

from ..store.folder import DRY_RUN_PREFIX
from . import json_tensors
from .config import read_metrics_path
from .models import ModelSpec
from .service import METADATA_FIELD, Service, Ticket
from .status import InvalidRequestError, RequestError, TooLargeError

type Message = Mapping[str, Any]
type Receive = Callable[[], Awaitable[Message]]

_MODEL = r"/v1/models/([^/:]+)(?:/versions/(\d{1,19})|/labels/([^/:]+))?"
_ROUTES = {
    "POST": re.compile(_MODEL + r":(predict|classify|regress)", re.IGNORECASE),
    "GET": re.compile(_MODEL + r"(?:/(metadata))?", re.IGNORECASE),
}
_JSON = b"application/json"
# Parsed JSON takes tens of bytes for each value, however short its text.
_BYTES_PER_VALUE = 8
_to_dict = functools.partial(
    json_format.MessageToDict,
    preserving_proto_field_name=True,
    always_print_fields_with_no_presence=True,
)


class RestApi:
    """Answers on the event loop, and sends all but the quickest predictions to `workers`."""

    def __init__(self, service: Service, workers: Executor) -> None:
        self._service, self._workers = service, workers
        self._metrics_path = read_metrics_path(service.options.monitoring_config_file)
        self._timeout = service.options.rest_api_timeout_in_ms / 1000

    async def __call__(
        self, scope: Message, receive: Receive, send: Callable[[Message], Awaitable[None]]
    ) -> None:
        status, content_type = 200, _JSON
        try:
            if scope["path"] == self._metrics_path:
                content_type = prometheus.CONTENT_TYPE_PLAIN_0_0_4.encode()
                body = prometheus.generate_latest(self._service.metrics)
            else:
                body = await self._answer(scope, receive)
        except RequestError as error:
            status, body = error.http_status, orjson.dumps({"error": str(error)})
        headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _answer(self, scope: Message, receive: Receive) -> bytes:
        call, target = _route(scope["method"], scope["raw_path"].decode())
        if call == "predict":
            with Ticket(self._service, target.name, "REST", self._timeout) as ticket:
                body = await self._read_body(dict(scope["headers"]), receive, ticket)
                ticket.enqueue()
                return await self._predict(target, body, ticket)
        if call == "status":
            return orjson.dumps(_to_dict(self._service.status(target)), option=orjson.OPT_INDENT_2)
        if call == "metadata":
            metadata = _to_dict(self._service.metadata(target))
            del metadata["metadata"][METADATA_FIELD]["@type"]
            return orjson.dumps(metadata, option=orjson.OPT_INDENT_2)
        raise RequestError(StatusCode.UNIMPLEMENTED, f":{call} is not served here. Use :predict.")

    async def _read_body(
        self, headers: Mapping[bytes, bytes], receive: Receive, ticket: Ticket
    ) -> bytes:
        ticket.check_size(int(headers.get(b"content-length", 0)))
        chunks = []
        message: Message = {"more_body": True}
        try:
            async with asyncio.timeout(self._timeout):
                while message.get("more_body"):
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise RequestError(StatusCode.CANCELLED, "the client hung up.")
                    ticket.hold(len(message["body"]))
                    chunks.append(message["body"])
        except TimeoutError:
            raise RequestError(
                StatusCode.DEADLINE_EXCEEDED, "the request's body did not arrive in time."
            ) from None
        body = b"".join(chunks)
        if headers.get(b"content-encoding") != b"gzip":
            return body
        try:
            limit = self._service.options.max_request_bytes
            body = zlib.decompressobj(wbits=31).decompress(body, limit + 1)
        except zlib.error as error:
            raise InvalidRequestError(f"the body is not gzip, as it claims: {error}.") from None
        ticket.hold(len(body))
        return body

    async def _predict(self, target: ModelSpec, text: bytes, ticket: Ticket) -> bytes:
        _, servable = self._service.models.find(target)
        most = self._service.options.max_request_bytes // _BYTES_PER_VALUE
        if len(text) > most and sum(map(text.count, (b",", b"[", b"{"))) > most:
            raise TooLargeError(f"the request holds more than the limit of {most} JSON values")
        # Parsing holds the GIL wherever it runs. Here, only one parsed body exists at a time.
        body = json_tensors.parse(text)
        endpoint = servable.endpoint(body.signature_name, StatusCode.INVALID_ARGUMENT)
        inputs, in_rows = json_tensors.decode(body, endpoint.numpy_dtypes), body.in_rows
        del body
        # "0," in the text can be eight bytes in an array.
        ticket.hold(max(sum(array.nbytes for array in inputs.values()) - len(text), 0))

        # A request that is refused for its outputs must not have changed the state.
        dry_run = servable.endpoints.get(DRY_RUN_PREFIX + endpoint.name)
        if json_tensors.is_sure_to_encode(endpoint.outputs, in_rows):
            dry_run = None

        def answer() -> bytes:
            if dry_run:
                json_tensors.encode(dry_run(inputs, ticket.time_left()), in_rows)
            return json_tensors.encode(endpoint(inputs, ticket.time_left()), in_rows)

        if endpoint.engine.is_quick(endpoint.name, inputs):
            return answer()
        return await asyncio.get_running_loop().run_in_executor(self._workers, answer)


def _route(method: str, path: str) -> tuple[str, ModelSpec]:
    if not path.lower().startswith("/v1/"):
        raise RequestError(StatusCode.NOT_FOUND, f"nothing is at {path}. Try /v1/models/NAME.")
    match = _ROUTES[method].fullmatch(path) if method in _ROUTES else None
    if match is None:
        raise InvalidRequestError(f"Malformed request: {method} {path}")
    name, version, label, call = match.groups()
    target = ModelSpec(unquote(name), int(version) if version else None, label and unquote(label))
    return (call or "status").lower(), target
