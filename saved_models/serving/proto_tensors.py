"""Tensors in the TensorProto messages of gRPC and of warm-up files."""

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from google.protobuf.wrappers_pb2 import BytesValue
from tensorflow.core.framework.tensor_pb2 import TensorProto

from jax2tf._base.types import NamedArrays

from ..store.tensors import to_array
from .status import InvalidRequestError

_MAX_RANK = 32
# The field that holds each dtype's values, and how it sees their bytes.
_FIELDS: dict[tf.DType, tuple[str, type | None]] = {
    tf.float32: ("float_val", None),
    tf.float64: ("double_val", None),
    tf.float16: ("half_val", np.uint16),
    tf.bfloat16: ("half_val", np.uint16),
    tf.complex64: ("scomplex_val", None),
    tf.complex128: ("dcomplex_val", None),
    tf.int64: ("int64_val", None),
    tf.uint32: ("uint32_val", None),
    tf.uint64: ("uint64_val", None),
    tf.bool: ("bool_val", None),
    tf.string: ("string_val", None),
    **dict.fromkeys([tf.int8, tf.int16, tf.int32, tf.uint8, tf.uint16], ("int_val", None)),
}
_PACKED_TAGS = {
    field: bytes([TensorProto.DESCRIPTOR.fields_by_name[field].number << 3 | 2])
    for field in ("float_val", "double_val", "scomplex_val", "dcomplex_val")
}
_VALUES_AT_ONCE = 1 << 16
BYTES_PER_STRING = 24


def decoded_size(protos: Mapping[str, TensorProto], dtypes: Mapping[str, tf.DType]) -> int:
    """Checks the inputs, and says how many bytes they ask for.

    That can be far more than was sent, because a short list of values repeats its last one.
    """
    total = 0
    for name, proto in protos.items():
        if name not in dtypes:
            raise InvalidRequestError(f"there is no input {name!r}, only {sorted(dtypes)}.")
        dtype = dtypes[name]
        if proto.dtype != dtype.as_datatype_enum:
            known = (d.name for d in _FIELDS if d.as_datatype_enum == proto.dtype)
            raise InvalidRequestError(
                f"input {name!r} is {next(known, 'of another dtype')}, "
                f"but the model expects {dtype.name}."
            )
        dims = proto.tensor_shape.dim
        if len(dims) > _MAX_RANK or any(dim.size < 0 for dim in dims):
            raise InvalidRequestError(
                f"input {name!r} needs a shape of at most {_MAX_RANK} sizes, none negative."
            )
        # An empty tensor's other sizes count too, since outputs may take them over.
        count = math.prod(max(dim.size, 1) for dim in dims)
        if dtype == tf.string:
            strings = proto.string_val
            repeated = max(count - len(strings), 0) * len(strings[-1]) if strings else 0
            total += count * BYTES_PER_STRING + repeated + sum(map(len, strings))
            total += len(proto.tensor_content)
        else:
            total += count * dtype.size
    return total


def decode(protos: Mapping[str, TensorProto]) -> NamedArrays:
    """The values of inputs that have passed `decoded_size`."""
    return {name: _decode_tensor(name, proto) for name, proto in protos.items()}


def encode(array: np.ndarray, proto: TensorProto, as_content: bool) -> None:
    """Writes `array` into an empty TensorProto."""
    dtype = tf.as_dtype(array.dtype)
    if as_content or dtype not in _FIELDS:
        proto.CopyFrom(tf.make_tensor_proto(array, dtype))
        return
    proto.dtype = dtype.as_datatype_enum
    proto.tensor_shape.SetInParent()
    for size in array.shape:
        proto.tensor_shape.dim.add(size=size)
    field, seen_as = _FIELDS[dtype]
    if field in _PACKED_TAGS:
        # On the wire such a field is the array's own bytes, which spares a Python float for each.
        packed = BytesValue(value=array.tobytes()).SerializeToString()
        proto.MergeFromString(packed and _PACKED_TAGS[field] + packed[1:])
        return
    values = array.ravel().view(seen_as) if seen_as else array.ravel()
    # A Python list takes up to 40 bytes for each value.
    for start in range(0, len(values), _VALUES_AT_ONCE):
        getattr(proto, field).extend(values[start : start + _VALUES_AT_ONCE].tolist())


def _decode_tensor(name: str, proto: TensorProto) -> np.ndarray:
    dtype = tf.as_dtype(proto.dtype)
    shape = tuple(dim.size for dim in proto.tensor_shape.dim)
    room = math.prod(shape) * (2 if dtype.is_complex else 1)
    typed = {field.name: len(value) for field, value in proto.ListFields() if field.is_repeated}
    # TensorFlow's parser would ignore surplus and misplaced values, and wrap those out of range.
    if typed.keys() - _FIELDS.get(dtype, ())[:1] or sum(typed.values()) > room:
        raise InvalidRequestError(
            f"input {name!r} is {dtype.name} with shape {shape}, but holds the values {typed}."
        )
    numbers = proto.int_val if dtype.size < 4 else ()
    if numbers and (min(numbers) < dtype.min or max(numbers) > dtype.max):
        raise InvalidRequestError(f"input {name!r} has a value out of range for {dtype.name}.")
    try:
        if (dtype.is_floating or dtype.is_integer) and (content := proto.tensor_content):
            # What most clients send, and a tenth of the general parser's cost.
            return np.frombuffer(content, dtype.as_numpy_dtype).reshape(shape)
        tensor = tf.raw_ops.ParseTensor(serialized=proto.SerializeToString(), out_type=dtype)
    except ValueError, tf.errors.InvalidArgumentError:
        raise InvalidRequestError(
            f"the values of input {name!r} do not make a {dtype.name} tensor of shape {shape}."
        ) from None
    return to_array(tensor)
