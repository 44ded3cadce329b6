"""TF Serving's gRPC API. Calls that are not listed here answer UNIMPLEMENTED."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError, Message
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

from . import proto_tensors
from .models import ModelSpec
from .service import METADATA_FIELD, Service, Ticket
from .status import InvalidRequestError, RequestError

# gRPC reports "no deadline" as a time that overflows TensorFlow's timeout.
_LONGEST_WAIT_SECONDS = 7 * 24 * 3600
# A message's size is known, and can be refused, only once it is all in memory.
_MESSAGES_READ_AT_ONCE = 8


class _Call(NamedTuple):
    target: ModelSpec
    request: Any
    size: int
    context: grpc.ServicerContext


def handlers(service: Service) -> list[grpc.GenericRpcHandler]:
    method = functools.partial(_method, service, threading.Semaphore(_MESSAGES_READ_AT_ONCE))
    prediction = {
        "Predict": method(_predict, PredictRequest),
        "GetModelMetadata": method(_metadata, GetModelMetadataRequest),
    }
    model = {"GetModelStatus": method(_status, GetModelStatusRequest)}
    return [
        grpc.method_handlers_generic_handler("tensorflow.serving.PredictionService", prediction),
        grpc.method_handlers_generic_handler("tensorflow.serving.ModelService", model),
    ]


def _method(
    service: Service,
    reading: threading.Semaphore,
    answer: Callable[[Service, _Call], Message],
    request_type: type[Message],
) -> grpc.RpcMethodHandler:
    def handle(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        try:
            with reading:
                call = _parse(next(messages, b""), request_type, context)
            return answer(service, call).SerializeToString()
        except RequestError as error:
            context.set_code(error.code)
            context.set_details(str(error))
            return b""

    # To a client this is a unary call, but its message waits on the wire until it is asked for.
    return grpc.stream_unary_rpc_method_handler(handle)


def _parse(message: bytes, request_type: type[Message], context: grpc.ServicerContext) -> _Call:
    try:
        request = request_type.FromString(message)
    except DecodeError:
        raise InvalidRequestError(f"the message is not a {request_type.__name__}.") from None
    if not request.HasField("model_spec"):
        raise InvalidRequestError("Missing ModelSpec")
    spec = request.model_spec
    if not spec.name:
        raise InvalidRequestError("Missing ModelSpec.name")
    version = spec.version.value if spec.HasField("version") else None
    target = ModelSpec(spec.name, version, spec.version_label or None)
    return _Call(target, request, len(message), context)


def _predict(service: Service, call: _Call) -> PredictResponse:
    target, request, size, context = call
    timeout = min(context.time_remaining(), _LONGEST_WAIT_SECONDS)
    with Ticket(service, target.name, "GRPC", timeout) as ticket:
        ticket.enqueue()
        version, servable = service.models.find(target)
        signature_name = request.model_spec.signature_name
        endpoint = servable.endpoint(signature_name, grpc.StatusCode.FAILED_PRECONDITION)
        names = list(request.output_filter or endpoint.outputs)
        if len(endpoint.outputs.keys() & names) != len(names):
            raise InvalidRequestError(
                f"output_filter may name each of {list(endpoint.outputs)} once, but is {names}."
            )
        ticket.hold(max(size, proto_tensors.decoded_size(request.inputs, endpoint.dtypes)))
        outputs = endpoint(proto_tensors.decode(request.inputs), ticket.time_left())
        response = PredictResponse()
        spec = response.model_spec
        spec.name, spec.version.value, spec.signature_name = target.name, version, endpoint.name
        as_content = service.options.enable_serialization_as_tensor_content
        for name in names:
            proto_tensors.encode(outputs[name], response.outputs[name], as_content)
        return response


def _metadata(service: Service, call: _Call) -> Message:
    fields = list(call.request.metadata_field)
    if set(fields) != {METADATA_FIELD}:
        raise InvalidRequestError(f"metadata_field is {fields}, but must be [{METADATA_FIELD!r}].")
    return service.metadata(call.target)


def _status(service: Service, call: _Call) -> Message:
    return service.status(call.target)
