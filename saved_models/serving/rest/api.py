"""TF Serving's REST API, as an ASGI application."""

import asyncio
import functools
import math
import re
import zlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, cast
from urllib.parse import unquote

import orjson
import prometheus_client as prometheus
from google.protobuf import json_format
from grpc import StatusCode

from ...store.folder import DRY_RUN_PREFIX
from .. import examples
from ..config import read_metrics_path
from ..endpoint import CLASSIFY, REGRESS
from ..models import ModelSpec
from ..servable import Servable
from ..service import METADATA_FIELD, Service, Ticket
from ..status import InvalidRequestError, RequestError, TooLargeError
from . import json_examples, json_tensors

type Message = Mapping[str, Any]
type Receive = Callable[[], Awaitable[Message]]

# In the scope of a request that has arrived in full, so that reading it needs no timer.
IS_WHOLE = "jax2tf.is_whole"
_MODEL = r"/v1/models/([^/:]+)(?:/versions/(\d{1,19})|/labels/([^/:]+))?"
_ROUTES = {
    "POST": re.compile(_MODEL + r":(predict|classify|regress)", re.IGNORECASE),
    "GET": re.compile(_MODEL + r"(?:/(metadata))?", re.IGNORECASE),
}
_METHODS = {"classify": CLASSIFY, "regress": REGRESS}
_JSON = b"application/json"
_CORS_HEADERS = [
    (b"access-control-allow-origin", b"*"),
    (b"access-control-allow-methods", b"POST, GET"),
    (b"access-control-allow-headers", b"Content-Type"),
]
# Parsed JSON takes tens of bytes for each value, however short its text.
_BYTES_PER_VALUE = 8
# The part of the largest request that any gzip body may unpack to.
_FREE_TO_UNPACK = 1 / 32
_to_dict = functools.partial(
    json_format.MessageToDict,
    preserving_proto_field_name=True,
    always_print_fields_with_no_presence=True,
)


class RestApi:
    """Answers on the event loop, but sends all but the quickest calls to a version's threads."""

    def __init__(self, service: Service) -> None:
        self._service, options = service, service.options
        self._metrics_path = read_metrics_path(options.monitoring_config_file)
        self._timeout = max(options.rest_api_timeout_in_ms, 0) / 1000 or math.inf
        self._patience = options.client_timeout_in_ms / 1000
        self._headers = _CORS_HEADERS if options.rest_api_enable_cors_support else []

    async def __call__(
        self, scope: Message, receive: Receive, send: Callable[[Message], Awaitable[None]]
    ) -> None:
        status, content_type, others = 200, _JSON, self._headers
        try:
            if scope["path"] == self._metrics_path:
                content_type = prometheus.CONTENT_TYPE_PLAIN_0_0_4.encode()
                body = self._service.metrics()
            else:
                body = await self._answer(scope, receive)
        except RequestError as error:
            status, body = error.http_status, orjson.dumps({"error": str(error)})
            if isinstance(error, _StalledError):
                others = [*others, (b"connection", b"close")]
        headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body)), *others]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _answer(self, scope: Message, receive: Receive) -> bytes:
        call, target = _route(scope["method"], scope["raw_path"].decode())
        if call == "preflight":
            if not re.match(rb"https?://", dict(scope["headers"]).get(b"origin", b"")):
                raise InvalidRequestError("a CORS preflight needs an Origin header.")
            return b""
        if call == "status":
            return orjson.dumps(_to_dict(self._service.status(target)), option=orjson.OPT_INDENT_2)
        if call == "metadata":
            metadata = _to_dict(self._service.metadata(target))
            del metadata["metadata"][METADATA_FIELD]["@type"]
            return orjson.dumps(metadata, option=orjson.OPT_INDENT_2)
        with Ticket(self._service, target.name, call, "REST", self._timeout) as ticket:
            text = await self._read_body(scope, receive, ticket)
            ticket.enqueue()
            _, servable = self._service.models.find(target)
            most = self._service.options.max_request_bytes // _BYTES_PER_VALUE
            if len(text) > most and sum(map(text.count, (b",", b"[", b"{"))) > most:
                raise TooLargeError(f"the request holds more than the limit of {most} JSON values")
            # Parsing holds the GIL wherever it runs. Here, only one parsed body exists at a time.
            if call == "predict":
                return await _predict(servable, text, ticket)
            return await _score(servable, _METHODS[call], text, ticket)

    async def _read_body(self, scope: Message, receive: Receive, ticket: Ticket) -> bytes:
        headers = dict(scope["headers"])
        ticket.check_size(int(headers.get(b"content-length", 0)))
        chunks = []
        message: Message = {"more_body": True}
        try:
            while message.get("more_body"):
                if IS_WHOLE in scope:
                    message = await receive()
                else:
                    seconds = min(self._patience, ticket.seconds_left)
                    message = await asyncio.wait_for(receive(), seconds)
                if message["type"] == "http.disconnect":
                    raise RequestError(StatusCode.CANCELLED, "the client hung up.")
                ticket.hold(len(message["body"]))
                chunks.append(message["body"])
        except TimeoutError:
            raise _StalledError(
                StatusCode.DEADLINE_EXCEEDED, "the request's body did not arrive in time."
            ) from None
        body = b"".join(chunks)
        if headers.get(b"content-encoding") != b"gzip":
            return body
        limit = ticket.most_from(len(body), _FREE_TO_UNPACK)
        try:
            text = zlib.decompressobj(wbits=31).decompress(body, limit + 1)
        except zlib.error as error:
            raise InvalidRequestError(f"the body is not gzip, as it claims: {error}.") from None
        if len(text) > limit:
            raise TooLargeError(f"a gzip body of {len(body)} bytes may unpack to only {limit}")
        ticket.hold(len(text))
        return text


class _StalledError(RequestError):
    """The rest of the request may never come, so its connection is closed."""


async def _predict(servable: Servable, text: bytes, ticket: Ticket) -> bytes:
    body = json_tensors.parse(text)
    endpoint = servable.endpoints.find(body.signature_name)
    endpoint.outputs_to_predict()
    inputs, in_rows = json_tensors.decode(body, endpoint.numpy_dtypes), body.in_rows
    del body
    inputs = {name: endpoint.inputs[name].with_hidden_axes(x) for name, x in inputs.items()}
    # "0," in the text can be eight bytes in an array.
    ticket.hold(max(sum(array.nbytes for array in inputs.values()) - len(text), 0))

    # A request that is refused for its outputs must not have changed the state.
    dry_run = servable.endpoints.get(DRY_RUN_PREFIX + endpoint.name)
    if json_tensors.is_sure_to_encode(endpoint.outputs, in_rows):
        dry_run = None

    def answer() -> bytes:
        if dry_run:
            json_tensors.encode(ticket.run(dry_run, inputs), in_rows)
        return json_tensors.encode(ticket.run(endpoint, inputs), in_rows)

    if endpoint.engine.is_quick(endpoint.name, inputs):
        return answer()
    return await _in_a_thread(servable, answer, ticket)


async def _score(servable: Servable, method: str, text: bytes, ticket: Ticket) -> bytes:
    signature_name, message = json_examples.parse(text)
    task = examples.Task(servable.endpoints.find(signature_name), method)
    ticket.hold_decoded(len(text), examples.serialized_size(message))
    rows = examples.serialize(message)
    del message

    def answer() -> bytes:
        outputs = ticket.run(task.endpoint, task.inputs(rows))
        return json_examples.encode(task.answer(outputs, len(rows)))

    return await _in_a_thread(servable, answer, ticket)


async def _in_a_thread(servable: Servable, answer: Callable[[], bytes], ticket: Ticket) -> bytes:
    """Ends at the deadline, even if the version's threads are in ops that cannot be stopped."""
    # The workers' queue keeps a job that was given up until its turn, but not its inputs.
    jobs = [answer]
    # `run_in_executor` with `asyncio.timeout` is this, but takes more turns of the loop.
    loop = asyncio.get_running_loop()
    woken = loop.create_future()
    # An error is taken out as it is raised, or its traceback would keep the inputs in a cycle.
    outcomes: list[bytes | Exception] = []

    def wake() -> None:
        if not woken.done():
            woken.set_result(None)

    def work() -> None:
        try:
            outcomes.append(jobs.pop()())
        except Exception as error:
            outcomes.append(error)
        loop.call_soon_threadsafe(wake)

    seconds = ticket.timeout()
    servable.rest_workers.submit(work)
    timer = loop.call_later(seconds, wake) if seconds else None
    try:
        await woken
    finally:
        jobs.clear()
        if timer:
            timer.cancel()
    if not outcomes:
        raise RequestError(
            StatusCode.DEADLINE_EXCEEDED, "the request timed out. See --rest_api_timeout_in_ms."
        )
    if isinstance(outcomes[0], bytes):
        return outcomes[0]
    raise cast(Exception, outcomes.pop())


def _route(method: str, path: str) -> tuple[str, ModelSpec]:
    if not path.lower().startswith("/v1/"):
        raise RequestError(StatusCode.NOT_FOUND, f"nothing is at {path}. Try /v1/models/NAME.")
    if method == "OPTIONS":
        return "preflight", ModelSpec("")
    match = _ROUTES[method].fullmatch(path) if method in _ROUTES else None
    if match is None:
        raise InvalidRequestError(f"Malformed request: {method} {path}")
    name, version, label, call = match.groups()
    target = ModelSpec(unquote(name), int(version) if version else None, label and unquote(label))
    return (call or "status").lower(), target
