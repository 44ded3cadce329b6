"""Reading and adding the tensors and ops of a TFLite subgraph."""

import collections
import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..flatbuffer import Model, schema
from ..tables import ABSENT, Op, Tensor, builtin_names, drop_unused_tensors, indices


class Graph:
    """One subgraph of a model. Tensors are known by their indices, as in the file."""

    def __init__(self, model: Model, index: int) -> None:
        self.model, self.index, self.table = model, index, model.subgraphs[index]
        self.tensors: list[Tensor] = self.table.tensors
        self.ops: list[Op] = self.table.operators

    @functools.cached_property
    def readers(self) -> dict[int, list[int]]:
        """The positions of the ops that read each tensor, before any edit."""
        readers = collections.defaultdict(list)
        for position, op in enumerate(self.ops):
            for tensor in dict.fromkeys(op.inputs):
                readers[tensor].append(position)
        return readers

    def kind(self, op: Op) -> str:
        return builtin_names()[self.model.operatorCodes[op.opcodeIndex].builtinCode]

    def is_float(self, tensor: int) -> bool:
        return tensor != ABSENT and self.tensors[tensor].type == schema().TensorType.FLOAT32

    def value(self, tensor: int) -> np.ndarray | None:
        """The array of a constant that is float32 or int32."""
        entry, types = self.tensors[tensor], schema().TensorType
        dtype = {types.FLOAT32: np.float32, types.INT32: np.int32}.get(entry.type)
        data = self.model.buffers[entry.buffer].data
        if tensor == ABSENT or dtype is None or data is None or not len(data):
            return None
        return np.frombuffer(data, dtype).reshape(() if entry.shape is None else entry.shape)

    def add_tensor(self, dtype: DTypeLike | str, shape: Sequence[int] = ()) -> int:
        """A size of -1 is open. `dtype` may be the schema's name for one, such as RESOURCE."""
        tensor = schema().TensorT()
        tensor.type, tensor.shape = _type_code(dtype), [1 if size < 0 else size for size in shape]
        tensor.shapeSignature = list(shape) if -1 in shape else None
        tensor.name, tensor.hasRank = b"", True
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def add_like(self, tensor: int, dtype: DTypeLike, quantization: Any = None) -> int:
        """A computed tensor with the shape and name of another."""
        entry = copy.copy(self.tensors[tensor])
        entry.type, entry.buffer, entry.quantization = _type_code(dtype), 0, quantization
        self.tensors.append(entry)
        return len(self.tensors) - 1

    def add_constant(self, array: np.ndarray, quantization: Any = None) -> int:
        """Tensors that are given the same array object share its buffer."""
        buffers = self.model.buffers
        shared = (i for i, buffer in enumerate(buffers) if buffer.data is array)
        if (index := next(shared, len(buffers))) == len(buffers):
            buffers.append(schema().BufferT())
            buffers[index].data = array
        tensor = self.add_tensor(array.dtype, array.shape)
        self.tensors[tensor].buffer, self.tensors[tensor].quantization = index, quantization
        return tensor

    def add_op(
        self,
        kind: str,
        inputs: Sequence[int],
        output: int | None,
        options: Any = None,
        version: int = 1,
    ) -> int:
        """Appends an op, and returns its output."""
        op = schema().OperatorT()
        op.opcodeIndex = self._opcode(kind, version)
        op.inputs, op.outputs = list(inputs), [] if output is None else [output]
        if options is not None:
            name = type(options).__name__.removesuffix("T")
            op.builtinOptionsType = getattr(schema().BuiltinOptions, name)
            op.builtinOptions = options
        self.ops.append(op)
        return ABSENT if output is None else output

    def add_like_op(self, op: Op, inputs: Sequence[int], output: int, version: int = 1) -> Op:
        """Appends a copy of `op` for other tensors, which need at least this version of it."""
        version = max(version, self.model.operatorCodes[op.opcodeIndex].version)
        self.add_op(self.kind(op), inputs, output, copy.copy(op.builtinOptions), version)
        return self.ops[-1]

    def add_reshape(self, tensor: int, shape: Sequence[int], output: int | None = None) -> int:
        if output is None:
            output = self.add_tensor(np.float32, shape)
        sizes = self.add_constant(np.array(shape, np.int32))
        return self.add_op("RESHAPE", [tensor, sizes], output)

    def _opcode(self, kind: str, version: int) -> int:
        builtin, codes = getattr(schema().BuiltinOperator, kind), self.model.operatorCodes
        for index, code in enumerate(codes):
            if (code.builtinCode, code.version) == (builtin, version):
                return index
        code = schema().OperatorCodeT()
        code.builtinCode, code.version = builtin, version
        code.deprecatedBuiltinCode = min(builtin, np.iinfo(np.int8).max)
        codes.append(code)
        return len(codes) - 1


def graphs(model: Model) -> list[Graph]:
    return [Graph(model, index) for index in range(len(model.subgraphs))]


def editable(model: Model) -> Model:
    """A copy to which tensors, ops, buffers and signatures can be added. It shares the weights."""
    model = copy.copy(model)
    model.buffers, model.operatorCodes = list(model.buffers), list(model.operatorCodes)
    model.signatureDefs = copy.deepcopy(model.signatureDefs)
    model.subgraphs = list(map(copy.copy, model.subgraphs))
    for table in model.subgraphs:
        table.tensors = list(table.tensors or ())
        table.operators = list(map(copy.copy, table.operators or ()))
        for owner in (table, *table.operators):
            owner.inputs, owner.outputs = indices(owner.inputs), indices(owner.outputs)
    return model


def drop_unused(model: Model) -> None:
    """Removes the tensors that no op of an `editable` model touches, and empties their buffers."""
    drop_unused_tensors(model)
    kept = {tensor.buffer for table in model.subgraphs for tensor in table.tensors}
    kept |= {entry.buffer for entry in model.metadata or ()}
    empty = schema().BufferT()
    model.buffers = [buffer if i in kept else empty for i, buffer in enumerate(model.buffers)]


def add_output(model: Model, signature: Any, name: str, tensor: int) -> None:
    entry = schema().TensorMapT()
    entry.name, entry.tensorIndex = name, tensor
    signature.outputs = [*(signature.outputs or ()), entry]
    model.subgraphs[signature.subgraphIndex].outputs.append(tensor)


def options(name: str, /, **fields: Any) -> Any:
    """One of the schema's tables, such as ReducerOptions."""
    table = getattr(schema(), f"{name}T")()
    for field, value in fields.items():
        setattr(table, field, value)
    return table


def _type_code(dtype: DTypeLike | str) -> int:
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name.upper()
    return getattr(schema().TensorType, name)
