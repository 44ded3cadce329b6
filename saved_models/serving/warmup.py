"""Replays a version's warm-up requests, and fails wherever TF Serving's warm-up would."""

from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from jax2tf._base.errors import ModelError
from jax2tf._base.types import NamedArrays

from ..runtime.batching import Batching
from ..store.records import MAX_WARMUP_RECORDS, WARMUP_FILE
from . import examples, proto_tensors
from .endpoint import CLASSIFY, REGRESS, Endpoint, Endpoints
from .status import InvalidRequestError, RequestError

_METHODS = {"classify_log": CLASSIFY, "regress_log": REGRESS}


def warm_up(path: Path, endpoints: Endpoints, batching: Batching | None, repeats: int) -> None:
    if not (path / WARMUP_FILE).exists():
        return
    for number, log in _records(path / WARMUP_FILE):
        try:
            for _ in range(max(repeats, 1)):
                _replay(log, endpoints, batching)
        except RequestError as error:
            raise ModelError(f"'{path}' fails record {number} of its warm-up: {error}") from error


def _records(file: Path) -> Iterator[tuple[int, PredictionLog]]:
    try:
        for number, record in enumerate(tf.data.TFRecordDataset(str(file)), start=1):
            if number > MAX_WARMUP_RECORDS:
                raise ModelError(f"'{file}' has more than {MAX_WARMUP_RECORDS} records.")
            yield number, PredictionLog.FromString(record.numpy())
    except (tf.errors.OpError, DecodeError) as error:
        raise ModelError(
            f"the warm-up file '{file}' is corrupt. Export the model again."
        ) from error


def _replay(log: PredictionLog, endpoints: Endpoints, batching: Batching | None) -> None:
    kind = log.WhichOneof("log_type")
    if kind is None:
        return
    request = getattr(log, kind).request
    if kind == "predict_log":
        endpoint = endpoints.find(request.model_spec.signature_name)
        endpoint.outputs_to_predict(request.output_filter)
        proto_tensors.decoded_size(request.inputs, endpoint.dtypes)
        _run(endpoint, proto_tensors.decode(request.inputs), batching)
        return
    if kind == "multi_inference_log":
        tasks = examples.tasks_of(request, endpoints)
    elif kind in _METHODS:
        tasks = [examples.Task(endpoints.find(request.model_spec.signature_name), _METHODS[kind])]
    else:
        raise InvalidRequestError(f"it is a {kind}, which cannot be replayed.")
    rows = examples.serialize(request.input)
    for task in tasks:
        task.answer(_run(task.endpoint, task.inputs(rows), batching), len(rows))


def _run(endpoint: Endpoint, inputs: NamedArrays, batching: Batching | None) -> NamedArrays:
    """TF Serving batches every signature, so its rules hold even for one that runs alone here."""
    if batching is None:
        return endpoint(inputs)
    rows = _rows_in_common(inputs)
    if rows > batching.max_batch_size:
        raise InvalidRequestError(
            f"it has {rows} rows, but max_batch_size is {batching.max_batch_size}. Raise that, or "
            "save the model with batch_buckets or with smaller examples."
        )
    outputs = endpoint(inputs)
    _rows_in_common(inputs | {f"output {name}": array for name, array in outputs.items()})
    return outputs


def _rows_in_common(arrays: NamedArrays) -> int:
    sizes = {array.shape[:1] for array in arrays.values()}
    if len(sizes) != 1 or () in sizes:
        shapes = {name: array.shape for name, array in arrays.items()}
        raise InvalidRequestError(
            f"batching needs one first size in every input and output, but they have {shapes}. "
            "Leave batching off, or add --enable_per_model_batching_parameters."
        )
    return sizes.pop()[0]
