"""TF Serving's gRPC API."""

import functools
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from tensorflow_serving.apis import model_service_pb2, prediction_service_pb2
from tensorflow_serving.apis.classification_pb2 import ClassificationResponse
from tensorflow_serving.apis.inference_pb2 import MultiInferenceResponse
from tensorflow_serving.apis.model_management_pb2 import ReloadConfigResponse
from tensorflow_serving.apis.predict_pb2 import PredictResponse
from tensorflow_serving.apis.regression_pb2 import RegressionResponse

from jax2tf._base.errors import Error
from jax2tf._base.types import NamedArrays

from .. import examples, proto_tensors
from ..config import models_in
from ..endpoint import CLASSIFY, REGRESS, Endpoint
from ..models import LabelError, ModelSpec
from ..service import METADATA_FIELD, Service, Ticket
from ..status import InvalidRequestError, RequestError
from .reader import Reader

SERVICES = {
    service.full_name: service
    for module in (prediction_service_pb2, model_service_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
}


class _Call(NamedTuple):
    service: Service
    name: str
    request: Any
    size: int
    context: grpc.ServicerContext


def handlers(service: Service, reader: Reader) -> list[grpc.GenericRpcHandler]:
    handler = functools.partial(_handler, service, reader)
    return [
        grpc.method_handlers_generic_handler(
            name, {m.name: handler(m) for m in descriptor.methods if m.name in _ANSWERS}
        )
        for name, descriptor in SERVICES.items()
    ]


def _handler(service: Service, reader: Reader, method: MethodDescriptor) -> grpc.RpcMethodHandler:
    name, kind = method.name, message_factory.GetMessageClass(method.input_type)

    def handle(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        try:
            request, size = reader.read(messages, kind, context)
            return _ANSWERS[name](_Call(service, name, request, size, context)).SerializeToString()
        except RequestError as error:
            context.set_code(error.code)
            context.set_details(str(error))
            return b""

    # To a client this is a unary call, but its message waits on the wire until it is asked for.
    return grpc.stream_unary_rpc_method_handler(handle)


def _target(request: Any) -> ModelSpec:
    if not request.HasField("model_spec"):
        raise InvalidRequestError("Missing ModelSpec")
    spec = request.model_spec
    if not spec.name:
        raise InvalidRequestError("Missing ModelSpec.name")
    version = spec.version.value if spec.HasField("version") else None
    return ModelSpec(spec.name, version, spec.version_label or None)


def _ticket(call: _Call, target: ModelSpec) -> Ticket:
    timeout = min(call.context.time_remaining(), call.service.options.grpc_timeout_in_ms / 1000)
    return Ticket(call.service, target.name, call.name, "GRPC", timeout)


class _Admitted:
    """A call that has its place in the queue, and the version that will answer it."""

    def __init__(self, call: _Call, target: ModelSpec, ticket: Ticket) -> None:
        ticket.enqueue()
        self._call, self._name, self._ticket = call, target.name, ticket
        self._version, servable = call.service.models.find(target)
        self.endpoints, self._turns = servable.endpoints, servable.grpc_turns

    def run(self, endpoint: Endpoint, inputs: NamedArrays) -> NamedArrays:
        try:
            self._turns.get(timeout=self._ticket.timeout())
        except queue.Empty:
            raise RequestError(
                grpc.StatusCode.DEADLINE_EXCEEDED, "the request timed out in the queue."
            ) from None
        try:
            if not self._call.context.is_active():
                raise RequestError(grpc.StatusCode.CANCELLED, "the client hung up.")
            return self._ticket.run(endpoint, inputs)
        finally:
            self._turns.put(None)

    def score(self, tasks: Sequence[examples.Task]) -> list[examples.Answer]:
        message = self._call.request.input
        self._ticket.hold_decoded(self._call.size, examples.serialized_size(message))
        rows = examples.serialize(message)
        return [t.answer(self.run(t.endpoint, t.inputs(rows)), len(rows)) for t in tasks]

    def sign(self, response: Any, endpoint: Endpoint) -> None:
        spec = response.model_spec
        spec.name, spec.signature_name = self._name, endpoint.name
        spec.version.value = self._version


def _predict(call: _Call) -> Message:
    request, target = call.request, _target(call.request)
    with _ticket(call, target) as ticket:
        admitted = _Admitted(call, target, ticket)
        signature_name = request.model_spec.signature_name
        endpoint = admitted.endpoints.find(signature_name, grpc.StatusCode.FAILED_PRECONDITION)
        names = endpoint.outputs_to_predict(request.output_filter)
        ticket.hold_decoded(call.size, proto_tensors.decoded_size(request.inputs, endpoint.dtypes))
        outputs = admitted.run(endpoint, proto_tensors.decode(request.inputs))
        response = PredictResponse()
        admitted.sign(response, endpoint)
        as_content = call.service.options.enable_serialization_as_tensor_content
        for name in names:
            proto_tensors.encode(outputs[name], response.outputs[name], as_content)
        return response


def _score(method: str, response_type: Any, call: _Call) -> Message:
    target = _target(call.request)
    with _ticket(call, target) as ticket:
        admitted = _Admitted(call, target, ticket)
        endpoint = admitted.endpoints.find(call.request.model_spec.signature_name)
        (answer,) = admitted.score([examples.Task(endpoint, method)])
        response = response_type()
        admitted.sign(response, endpoint)
        answer.fill(response.result)
        return response


def _multi_inference(call: _Call) -> Message:
    if not call.request.tasks:
        raise InvalidRequestError("the request has no task.")
    # As on TF Serving, the first task chooses the version for all.
    target = _target(call.request.tasks[0])
    with _ticket(call, target) as ticket:
        admitted = _Admitted(call, target, ticket)
        tasks = examples.tasks_of(call.request, admitted.endpoints)
        response = MultiInferenceResponse()
        for task, answer in zip(tasks, admitted.score(tasks)):
            result = response.results.add()
            admitted.sign(result, task.endpoint)
            if task.method == CLASSIFY:
                answer.fill(result.classification_result)
            else:
                answer.fill(result.regression_result)
        return response


def _metadata(call: _Call) -> Message:
    target, fields = _target(call.request), list(call.request.metadata_field)
    if set(fields) != {METADATA_FIELD}:
        raise InvalidRequestError(f"metadata_field is {fields}, but must be [{METADATA_FIELD!r}].")
    return call.service.metadata(target)


def _status(call: _Call) -> Message:
    return call.service.status(_target(call.request))


def _reload(call: _Call) -> Message:
    if not call.service.options.allow_reload_config_requests:
        raise RequestError(
            grpc.StatusCode.UNIMPLEMENTED,
            "HandleReloadConfigRequest lets a client load any path, so it is off. "
            "Start the server with --allow_reload_config_requests to turn it on.",
        )
    try:
        call.service.reload(models_in(call.request.config, "the request"))
    except RequestError:
        raise
    except LabelError as error:
        raise RequestError(grpc.StatusCode.FAILED_PRECONDITION, str(error)) from None
    except Error as error:
        raise InvalidRequestError(str(error)) from None
    return ReloadConfigResponse(status={})


_ANSWERS: dict[str, Callable[[_Call], Message]] = {
    "Predict": _predict,
    "Classify": functools.partial(_score, CLASSIFY, ClassificationResponse),
    "Regress": functools.partial(_score, REGRESS, RegressionResponse),
    "MultiInference": _multi_inference,
    "GetModelMetadata": _metadata,
    "GetModelStatus": _status,
    "HandleReloadConfigRequest": _reload,
}
