"""A TFLite file as objects to edit, and back, with one copy of its weights at most.

Tensors of several subgraphs may share a buffer, and so may two tensors of different shapes.
"""

import copy
import struct
from types import ModuleType
from typing import Any

import numpy as np

from jax2tf._base.errors import import_extra

type Model = Any  # the schema's ModelT

MAX_BYTES = 2**31  # of a FlatBuffer. A larger file keeps its weights behind the FlatBuffer.
_ALIGNMENT = 64
# Where the schema's Buffer table lists its fields.
_DATA_FIELD, _OFFSET_FIELD = 4, 6


def schema() -> ModuleType:
    return import_extra("ai_edge_litert.schema_py_generated", "tflite")


def read_model(content: bytes) -> Model:
    """Each buffer's `data` is None, or a uint8 view of `content`."""
    model = schema().ModelT.InitFromPackedBuf(content, 0)
    for buffer in model.buffers:
        if buffer.offset > 1:
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    return model


def write_model(model: Model) -> bytes:
    """A buffer's `data` may be any array. Its bytes are stored in row-major order."""
    arrays = [_as_bytes(buffer.data) for buffer in model.buffers]
    filled = {i: array for i, array in enumerate(arrays) if array.size}
    head = _pack(model, arrays, is_outside=False)
    is_outside = len(head) + sum(a.size + 2 * _ALIGNMENT for a in filled.values()) >= MAX_BYTES
    if is_outside:
        head = _pack(model, arrays, is_outside=True)
    packed = schema().Model.GetRootAs(head)
    parts: list[Any] = [head]
    end = len(head)
    for index, array in filled.items():
        start = end + 4 + -(end + 4) % _ALIGNMENT
        table = packed.Buffers(index)._tab
        if is_outside:
            struct.pack_into("<Q", head, table.Pos + table.Offset(_OFFSET_FIELD), start)
            parts += [bytes(start - end), array]
        else:  # A field points forward to its vector, which starts with its length.
            field = table.Pos + table.Offset(_DATA_FIELD)
            struct.pack_into("<I", head, field, start - 4 - field)
            parts += [bytes(start - 4 - end), struct.pack("<I", array.size), array]
        end = start + array.size
    return b"".join(parts)


def _as_bytes(data: Any) -> np.ndarray:
    if data is None or isinstance(data, bytes | bytearray):
        return np.frombuffer(data or b"", np.uint8)
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)


def _pack(model: Model, arrays: list[np.ndarray], is_outside: bool) -> bytearray:
    """The FlatBuffer without its buffers, which its builder would copy several times."""
    model = copy.copy(model)
    model.buffers = [schema().BufferT() for _ in arrays]
    for buffer, array in zip(model.buffers, arrays):
        if is_outside and array.size:
            buffer.offset, buffer.size = 1, array.size
        elif array.size:
            buffer.data = array[:1]
    builder = _sharing_builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return builder.Output()


def _sharing_builder() -> Any:
    """Equal vectors are stored once, since each tensor of a shared table lists all its scales."""
    places: dict[tuple[str, bytes], int] = {}
    base: Any = import_extra("flatbuffers", "tflite").Builder

    class Builder(base):
        def CreateNumpyVector(self, array: np.ndarray) -> int:
            key = array.dtype.str, array.tobytes()
            if key not in places:
                places[key] = super().CreateNumpyVector(array)
            return places[key]

    return Builder()
