"""The files beside the graph: stored examples, and TF Serving's warm-up and batching settings."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf import empty_pb2, message, unknown_fields, wrappers_pb2
from tensorflow.core.framework import tensor_pb2

from jax2tf._base.errors import ModelError
from jax2tf._base.types import NamedArrays, StrPath

from .folder import DRY_RUN_PREFIX
from .tensors import Tensor, to_array

EXAMPLES_FILE = "assets.extra/jax2tf_examples"
WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
BATCHING_FILE = "batching_params.pbtxt"
# TF Serving refuses to load a model that has more.
MAX_WARMUP_RECORDS = 1000
# With batching on, it also refuses a warm-up request of more rows than max_batch_size.
DEFAULT_MAX_BATCH_SIZE = 1000
_ARRAY_FIELDS = ("inputs", "expected", "slack")


@dataclasses.dataclass
class Case:
    """One request, and what JAX answers."""

    signature: str
    inputs: NamedArrays
    expected: NamedArrays
    # For each output, relative to an element plus the output's typical size.
    tolerances: dict[str, float]
    # The further, absolute error allowed. A discrete value that differs is off by 1.
    slack: NamedArrays = dataclasses.field(default_factory=dict)
    # How many elements of a discrete output may differ, since a lower precision decides near ties.
    changes: dict[str, int] = dataclasses.field(default_factory=dict)
    # The outputs that JAX computed from nothing but NaN, as in an `argmax` of such scores.
    from_nan: list[str] = dataclasses.field(default_factory=list)

    def is_free(self, name: str) -> bool:
        """Whether any value of this output is accepted."""
        want = self.expected[name]
        if 0 < want.size <= self.changes.get(name, 0):
            return True
        largest_error = 1 if want.dtype.kind in "biuOS" else np.inf
        return name in self.slack and bool((self.slack[name] >= largest_error).all())


def write_cases(path: Path, cases: Iterable[Case]) -> None:
    """Stores each case as a tf.train.Example of serialized tensors, named `field/name`."""

    def encode(case: Case) -> bytes:
        example = tf.train.Example()
        features = example.features.feature
        features["signature"].bytes_list.value.append(case.signature.encode())
        for name, tolerance in case.tolerances.items():
            features[f"tolerances/{name}"].float_list.value.append(tolerance)
        for name, count in case.changes.items():
            features[f"changes/{name}"].int64_list.value.append(count)
        for name in case.from_nan:
            features["from_nan"].bytes_list.value.append(name.encode())
        for field in _ARRAY_FIELDS:
            for name, array in getattr(case, field).items():
                features[f"{field}/{name}"].bytes_list.value.append(_serialize(array))
        return example.SerializeToString(deterministic=True)

    _write_records(path / EXAMPLES_FILE, [encode(case) for case in cases])


def read_cases(path: StrPath) -> list[Case]:
    """The examples that the model was verified on, in the order in which they ran."""
    file = Path(path, EXAMPLES_FILE)
    if not file.exists():
        raise ModelError(
            f"'{path}' has no stored examples: {EXAMPLES_FILE} is missing. Only jax2tf.save "
            "writes them, and `jax2tf inspect` says why if it did not."
        )
    try:
        cases = [_decode(record.numpy()) for record in tf.data.TFRecordDataset(str(file))]
    except tf.errors.OpError, message.DecodeError, LookupError:
        cases = []
    if not cases:
        raise ModelError(f"'{file}' is truncated or corrupt. Copy or export the model again.")
    return cases


def example_inputs(path: StrPath) -> dict[str, list[NamedArrays]]:
    """The stored requests of each signature."""
    requests: dict[str, list[NamedArrays]] = {}
    for case in read_cases(path):
        requests.setdefault(case.signature, []).append(case.inputs)
    return requests


def sample_inputs(path: Path, signature: str, inputs: Mapping[str, Tensor]) -> list[NamedArrays]:
    """The signature's stored requests, or else one that holds ones."""
    stored = example_inputs(path) if (path / EXAMPLES_FILE).exists() else {}
    return stored.get(signature) or [{name: tensor.ones() for name, tensor in inputs.items()}]


def write_warmup(path: Path, requests: Iterable[tuple[str, NamedArrays]]) -> None:
    """Writes a PredictionLog for each distinct signature and set of input shapes."""
    distinct = {(name, *(a.shape for a in inputs.values())): inputs for name, inputs in requests}
    logs = [_prediction_log(str(key[0]), inputs) for key, inputs in distinct.items()]
    _write_records(path / WARMUP_FILE, logs[:MAX_WARMUP_RECORDS])


def has_own_warmup(path: Path) -> bool:
    """Whether each warm-up request is a stored example, as `write_warmup` encodes it.

    For a batch bucket, the example's rows are cut or added to.
    """

    def begins_alike(one: np.ndarray, other: np.ndarray) -> bool:
        rows = (slice(min(len(one), len(other))),) if one.ndim and other.ndim else ()
        return _serialize(one[*rows, ...]) == _serialize(other[*rows, ...])

    def is_own(log: bytes) -> bool:
        request = _values(_values(log, 6)[0], 1)[0]
        signature = _values(_values(request, 1)[0], 3)[0].decode()
        inputs = {_values(x, 1)[0].decode(): _parse(_values(x, 2)[0]) for x in _values(request, 2)}
        return log == _prediction_log(signature, inputs) and any(
            all(begins_alike(inputs[name], array) for name, array in example.items())
            for example in examples[signature.removeprefix(DRY_RUN_PREFIX)]
        )

    try:
        examples = example_inputs(path)
        return all(is_own(log.numpy()) for log in tf.data.TFRecordDataset(str(path / WARMUP_FILE)))
    except ModelError, tf.errors.OpError, message.DecodeError, LookupError, ValueError, TypeError:
        return False


def write_batching_parameters(path: Path, buckets: Sequence[int]) -> None:
    (path / BATCHING_FILE).write_text(batching_parameters(buckets))


def batching_parameters(buckets: Sequence[int]) -> str:
    lines = [
        f"max_batch_size {{ value: {buckets[-1]} }}",
        "batch_timeout_micros { value: 1000 }",
        "max_enqueued_batches { value: 1000 }",
        *(f"allowed_batch_sizes: {size}" for size in buckets),
    ]
    return "\n".join(lines) + "\n"


def _decode(record: bytes) -> Case:
    features = tf.train.Example.FromString(record).features.feature
    signature = features["signature"].bytes_list.value[0].decode()
    case = Case(signature, {}, {}, {})
    for key in sorted(features):
        field, _, name = key.partition("/")
        if field in _ARRAY_FIELDS:
            getattr(case, field)[name] = _parse(features[key].bytes_list.value[0])
        elif field == "changes":
            case.changes[name] = features[key].int64_list.value[0]
        elif field == "from_nan":
            case.from_nan = [text.decode() for text in features[key].bytes_list.value]
    for name in case.expected:
        # Format 1 has one tolerance for all outputs.
        key = "tolerance" if "tolerance" in features else f"tolerances/{name}"
        case.tolerances[name] = features[key].float_list.value[0]
    return case


def _serialize(array: np.ndarray) -> bytes:
    return tf.make_tensor_proto(array).SerializeToString()


def _parse(serialized: bytes) -> np.ndarray:
    dtype = tf.as_dtype(tensor_pb2.TensorProto.FromString(serialized).dtype)
    return to_array(tf.io.parse_tensor(serialized, dtype))


def _prediction_log(signature: str, inputs: NamedArrays) -> bytes:
    # Encoded by field number, since the package with these messages is an optional extra.
    request = _field(1, _field(3, signature.encode()))  # model_spec.signature_name
    for name, array in inputs.items():
        request += _field(2, _field(1, name.encode()) + _field(2, _serialize(array)))  # inputs
    return _field(6, _field(1, request))  # predict_log.request


def _field(number: int, payload: bytes) -> bytes:
    """A length-delimited protobuf field: BytesValue's encoding, under another tag."""
    encoded = wrappers_pb2.BytesValue(value=payload).SerializeToString()
    return bytes([number << 3 | 2]) + encoded[1:]


def _values(encoded: bytes, number: int) -> list[bytes]:
    """Undoes `_field`, for each field of this number."""
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(encoded))
    return [field.data for field in fields if field.field_number == number]


def _write_records(file: Path, records: Sequence[bytes]) -> None:
    if not records:
        return
    file.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(file)) as writer:
        for record in records:
            writer.write(record)
