"""One version of a model: loaded, warmed up, and ready for requests."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from grpc import StatusCode
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from jax2tf._base.errors import ModelError
from jax2tf._base.types import NamedArrays

from ..runtime.batching import Batching
from ..runtime.engine import Engine, EngineError
from ..runtime.served import with_lite
from ..runtime.session import SessionEngine
from ..store.folder import DEFAULT_SIGNATURE
from ..store.records import BATCHING_FILE, MAX_WARMUP_RECORDS, WARMUP_FILE
from ..store.tensors import described
from . import proto_tensors
from .config import read_batching
from .options import ServerOptions
from .status import InvalidRequestError, RequestError

_CALLS_NOT_SERVED = ("classify_log", "regress_log", "multi_inference_log")


class Endpoint:
    """One signature, which checks each request against `definition` and gives it to `engine`."""

    def __init__(self, name: str, definition: SignatureDef, engine: Engine) -> None:
        self.name, self.engine = name, engine
        self.inputs, self.outputs = described(definition.inputs), described(definition.outputs)
        self.dtypes = {key: tf.as_dtype(tensor.dtype) for key, tensor in self.inputs.items()}
        self.numpy_dtypes = {key: np.dtype(d.as_numpy_dtype) for key, d in self.dtypes.items()}
        self._defaults = {key: tf.make_ndarray(value) for key, value in definition.defaults.items()}

    def __call__(self, inputs: NamedArrays, timeout: float | None = None) -> NamedArrays:
        """Runs on arrays of the right dtypes, and gives up after `timeout` seconds."""
        inputs = self._defaults | inputs
        if missing := self.inputs.keys() - inputs.keys():
            raise InvalidRequestError(f"the request lacks the inputs {sorted(missing)}.")
        # An engine checks nothing, and its graph was optimised for these shapes.
        for name, expected in self.inputs.items():
            if not expected.accepts(inputs[name].shape):
                raise InvalidRequestError(
                    f"input {name!r} has shape {inputs[name].shape}, "
                    f"but the model expects {expected.shape}."
                )
        try:
            return self.engine(self.name, inputs, timeout)
        except EngineError as error:
            raise RequestError.from_tf(error) from None


class Servable:
    """A version that has answered its warm-up requests.

    `batching` is the server's setting, unless `options` asks for each version's own.
    """

    def __init__(self, path: Path, options: ServerOptions, batching: Batching | None) -> None:
        if options.enable_per_model_batching_parameters:
            own = path / BATCHING_FILE
            batching = read_batching(own) if own.exists() else None
        config = tf.compat.v1.ConfigProto(
            allow_soft_placement=True,
            intra_op_parallelism_threads=options.tensorflow_intra_op_parallelism,
            inter_op_parallelism_threads=options.tensorflow_inter_op_parallelism,
        )
        session = SessionEngine(path, config, batching, trust_unmarked=options.batch_without_proof)
        self.path, self.definitions = path, session.definitions
        self.endpoints = {
            name: Endpoint(name, self.definitions[name], session) for name in session.signatures
        }
        # TensorFlow answers what LiteRT cannot, so it is warmed up for every shape first.
        if options.enable_model_warmup and (path / WARMUP_FILE).exists():
            self._warm_up(session)
        if options.enable_litert:
            engine = with_lite(session, path, options.tensorflow_intra_op_parallelism)
            for endpoint in self.endpoints.values():
                endpoint.engine = engine

    def endpoint(self, name: str, if_missing: StatusCode) -> Endpoint:
        """The signature that a request names. REST and gRPC differ in their code for none."""
        name = name or DEFAULT_SIGNATURE
        if name not in self.endpoints:
            raise RequestError(
                if_missing,
                f'Serving signature "{name}" not found. The model has {sorted(self.endpoints)}.',
            )
        return self.endpoints[name]

    def _warm_up(self, session: SessionEngine) -> None:
        try:
            for request in _warmup_requests(self.path / WARMUP_FILE):
                name = request.model_spec.signature_name
                endpoint = self.endpoint(name, StatusCode.FAILED_PRECONDITION)
                proto_tensors.decoded_size(request.inputs, endpoint.dtypes)
                inputs = proto_tensors.decode(request.inputs)
                # The file was written without knowing this server's largest batch.
                if batched := session.signatures[endpoint.name].batched:
                    inputs = {key: array[: batched.max_rows] for key, array in inputs.items()}
                endpoint(inputs)
        except RequestError as error:
            raise ModelError(f"'{self.path}' fails its warm-up: {error}") from error


def _warmup_requests(file: Path) -> Iterator[PredictRequest]:
    try:
        for count, record in enumerate(tf.data.TFRecordDataset(str(file)), start=1):
            if count > MAX_WARMUP_RECORDS:
                raise ModelError(f"'{file}' has more than {MAX_WARMUP_RECORDS} records.")
            log = PredictionLog.FromString(record.numpy())
            kind = log.WhichOneof("log_type")
            if kind == "predict_log":
                yield log.predict_log.request
            elif kind not in _CALLS_NOT_SERVED:
                raise ModelError(f"record {count} of '{file}' is not a predict_log.")
    except (tf.errors.OpError, DecodeError) as error:
        raise ModelError(
            f"the warm-up file '{file}' is corrupt. Export the model again."
        ) from error
