"""Classify, Regress and MultiInference: the calls that send tf.train.Examples to a signature."""

from typing import Any, NamedTuple

import numpy as np
from grpc import StatusCode
from tensorflow_serving.apis.inference_pb2 import MultiInferenceRequest
from tensorflow_serving.apis.input_pb2 import Input

from jax2tf._base.types import NamedArrays

from .endpoint import CLASSIFY, REGRESS, Endpoint, Endpoints
from .proto_tensors import BYTES_PER_STRING
from .status import InvalidRequestError, RequestError

_INPUT = "inputs"
_OUTPUT_DTYPES = {
    CLASSIFY: {"classes": "string", "scores": "float32"},
    REGRESS: {"outputs": "float32"},
}


class Answer(NamedTuple):
    """A score for each example or, with `labels`, for each example and class."""

    scores: np.ndarray
    labels: np.ndarray | None = None

    def fill(self, result: Any) -> None:
        """Writes it into an empty ClassificationResult or RegressionResult."""
        if self.labels is None:
            for value in self.scores.tolist():
                result.regressions.add(value=value)
            return
        for labels, scores in zip(self.labels, self.scores):
            classes = result.classifications.add().classes
            for label, score in zip(labels, scores.tolist()):
                classes.add(label=label, score=score)


class Task:
    """A signature that has the inputs and outputs that `method` asks for."""

    def __init__(self, endpoint: Endpoint, method: str) -> None:
        self.endpoint, self.method = endpoint, method
        if method not in _OUTPUT_DTYPES:
            raise RequestError(
                StatusCode.UNIMPLEMENTED,
                f"method_name is {method!r}, but must be {CLASSIFY!r} or {REGRESS!r}.",
            )
        if endpoint.checked_method not in (None, method):
            raise self._error(f"its method_name is {endpoint.checked_method!r}")
        dtypes = _OUTPUT_DTYPES[method]
        self._names = [name for name in dtypes if name in endpoint.outputs]
        if endpoint.all_inputs != [_INPUT] or endpoint.dtypes.get(_INPUT) != "string":
            raise self._error(
                f"its inputs are {endpoint.all_inputs}, and not just {_INPUT!r}, of strings"
            )
        if not self._names or len(endpoint.all_outputs) > len(dtypes):
            raise self._error(f"its outputs are {endpoint.all_outputs}, and not {list(dtypes)}")
        for name in self._names:
            if (dtype := endpoint.outputs[name].dtype) != dtypes[name]:
                raise self._error(f"its output {name!r} is {dtype}, and not {dtypes[name]}")

    def inputs(self, examples: np.ndarray) -> NamedArrays:
        return {_INPUT: examples}

    def answer(self, outputs: NamedArrays, rows: int) -> Answer:
        """What the signature's outputs say about a request of so many examples."""
        shapes = {name: outputs[name].shape for name in self._names}
        shape = shapes[self._names[0]]
        if self.method == REGRESS:
            if shape not in ((rows,), (rows, 1)):
                raise self._error(f"its output has shape {shape} for {rows} examples")
            return Answer(outputs["outputs"].reshape(rows))
        if len(set(shapes.values())) > 1 or len(shape) != 2 or shape[0] != rows:
            raise self._error(f"its outputs have shapes {shapes}, and not ({rows}, classes)")
        texts = np.full(shape, "", object)
        if "classes" in outputs:
            try:
                texts.flat = [label.decode() for label in outputs["classes"].flat]
            except UnicodeDecodeError:
                raise self._error("one of its classes is not UTF-8 text") from None
        return Answer(outputs.get("scores", np.zeros(shape, np.float32)), texts)

    def _error(self, cause: str) -> InvalidRequestError:
        call = self.method.rpartition("/")[2]
        return InvalidRequestError(f"signature {self.endpoint.name!r} cannot {call}: {cause}.")


def tasks_of(request: MultiInferenceRequest, endpoints: Endpoints) -> list[Task]:
    """All are checked before any runs."""
    models = {task.model_spec.name for task in request.tasks}
    if len(models) != 1 or "" in models:
        raise InvalidRequestError(f"the tasks must name one model, but name {sorted(models)}.")
    tasks: dict[str, Task] = {}
    for task in request.tasks:
        endpoint = endpoints.find(task.model_spec.signature_name)
        if endpoint.name in tasks:
            raise InvalidRequestError(f"two tasks name the signature {endpoint.name!r}.")
        tasks[endpoint.name] = Task(endpoint, task.method_name)
    return list(tasks.values())


def serialized_size(message: Input) -> int:
    """The bytes that `serialize` needs. They can be far more than was sent, given a context."""
    shared = message.example_list_with_context
    count = len(message.example_list.examples) + len(shared.examples)
    return message.ByteSize() + count * (shared.context.ByteSize() + BYTES_PER_STRING)


def serialize(message: Input) -> np.ndarray:
    """Each example as a string, with those features of the context that it lacks itself."""
    shared = message.example_list_with_context
    examples = message.example_list.examples or shared.examples
    if not examples:
        raise InvalidRequestError("the request's input holds no example.")
    context = shared.context.SerializeToString()
    return np.array([context + example.SerializeToString() for example in examples], object)
