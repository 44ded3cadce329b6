"""Turns a version's folder into a servable that has answered its warm-up requests."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from grpc import StatusCode
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from jax2tf._base.errors import ModelError

from ..store.records import BATCHING_FILE, WARMUP_FILE
from . import proto_tensors
from .batching import Batching
from .config import read_batching
from .options import ServerOptions
from .servable import Endpoint, Servable
from .status import RequestError

_MAX_WARMUP_RECORDS = 1000
_CALLS_NOT_SERVED = ("classify_log", "regress_log", "multi_inference_log")


class Loader:
    """Loads versions as the flags say."""

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        path = options.batching_parameters_file
        self._batching = read_batching(path) if path else Batching()
        self._session_config = tf.compat.v1.ConfigProto(
            allow_soft_placement=True,
            intra_op_parallelism_threads=options.tensorflow_intra_op_parallelism,
            inter_op_parallelism_threads=options.tensorflow_inter_op_parallelism,
        )

    def __call__(self, path: Path) -> Servable:
        batching, trust = self._batching_for(path), self._options.batch_without_proof
        servable = Servable(path, batching, self._session_config, trust_unmarked=trust)
        if self._options.enable_model_warmup:
            try:
                for endpoint, inputs in warmup_requests(servable):
                    # The file was written without knowing this server's largest batch.
                    rows = endpoint.max_rows
                    endpoint({k: v[:rows] for k, v in inputs.items()} if rows else inputs)
            except RequestError as error:
                raise ModelError(f"'{path}' fails its warm-up: {error}") from error
        return servable

    def _batching_for(self, path: Path) -> Batching | None:
        if self._options.enable_per_model_batching_parameters:
            own = path / BATCHING_FILE
            return read_batching(own) if own.exists() else None
        return self._batching if self._options.enable_batching else None


def warmup_requests(servable: Servable) -> Iterator[tuple[Endpoint, dict[str, np.ndarray]]]:
    """The predictions in the model's warm-up file, if it has one."""
    path = servable.path / WARMUP_FILE
    if not path.exists():
        return
    try:
        for count, record in enumerate(tf.data.TFRecordDataset(str(path)), start=1):
            if count > _MAX_WARMUP_RECORDS:
                raise ModelError(f"'{path}' has more than {_MAX_WARMUP_RECORDS} records.")
            log = PredictionLog.FromString(record.numpy())
            kind = log.WhichOneof("log_type")
            if kind in _CALLS_NOT_SERVED:
                continue
            if kind != "predict_log":
                raise ModelError(f"record {count} of '{path}' is not a predict_log.")
            request = log.predict_log.request
            name = request.model_spec.signature_name
            endpoint = servable.endpoint(name, StatusCode.FAILED_PRECONDITION)
            proto_tensors.decoded_size(request.inputs, endpoint.dtypes)
            yield endpoint, proto_tensors.decode(request.inputs)
    except (tf.errors.OpError, DecodeError) as error:
        raise ModelError(
            f"the warm-up file '{path}' is corrupt. Export the model again."
        ) from error
