"""Small edits to a model's tensors and ops, and dropping what they leave unused."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..flatbuffer import Model, schema
from ..tables import ABSENT, Op, Tensor, builtin_names, drop_unused_tensors, indices, kept

type Subgraph = Any  # the schema's SubGraphT

_LAST_SHORT_CODE = 127  # the schema's older field for an op's code has one byte


class Editor:
    """A tensor is its index in a subgraph. A buffer that is added here holds a typed array."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.schema = schema()
        self._arrays: set[int] = set()
        model.operatorCodes = model.operatorCodes or []
        for signature in model.signatureDefs:
            signature.inputs = signature.inputs or []
        for graph in model.subgraphs:
            for tensor in graph.tensors:
                tensor.shape = indices(tensor.shape)
            graph.operators = graph.operators or []
            for owner in (graph, *graph.operators):
                owner.inputs, owner.outputs = indices(owner.inputs), indices(owner.outputs)

    def name(self, op: Op) -> str:
        return builtin_names()[self.model.operatorCodes[op.opcodeIndex].builtinCode]

    def operators(self) -> Iterator[tuple[Subgraph, Op]]:
        """Every op. The one that was yielded last may be replaced."""
        for graph in self.model.subgraphs:
            for op in list(graph.operators):
                yield graph, op

    def bodies(self, op: Op) -> list[Subgraph]:
        """A loop's condition and body, or the branches of an `IF`."""
        match self.name(op), op.builtinOptions:
            case "WHILE", options:
                called = [options.condSubgraphIndex, options.bodySubgraphIndex]
            case "IF", options:
                called = [options.thenSubgraphIndex, options.elseSubgraphIndex]
            case _:
                called = []
        return [self.model.subgraphs[index] for index in called]

    def is_constant(self, graph: Subgraph, tensor: int) -> bool:
        return self.model.buffers[graph.tensors[tensor].buffer].data is not None

    def is_weight(self, graph: Subgraph, tensor: int) -> bool:
        """Whether it is a constant that the converter has not seen."""
        return tensor != ABSENT and graph.tensors[tensor].buffer in self._arrays

    def array(self, graph: Subgraph, weight: int) -> np.ndarray:
        tensor = graph.tensors[weight]
        return self.model.buffers[tensor.buffer].data.reshape(tensor.shape)

    def add_buffer(self, array: np.ndarray) -> int:
        self.model.buffers.append(self.schema.BufferT(data=array))
        self._arrays.add(len(self.model.buffers) - 1)
        return len(self.model.buffers) - 1

    def add_tensor(self, graph: Subgraph, like: Tensor, **changes: Any) -> int:
        tensor = copy.copy(like)
        vars(tensor).update(changes)
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1

    def add_constant(self, graph: Subgraph, array: np.ndarray, name: str) -> int:
        kind = getattr(self.schema.TensorType, array.dtype.name.upper())
        tensor = self.schema.TensorT(shape=list(array.shape), type=kind, name=name, hasRank=True)
        return self.add_tensor(graph, tensor, buffer=self.add_buffer(array))

    def new_operator(
        self,
        name: str,
        inputs: Sequence[int],
        outputs: Sequence[int] = (),
        options: Any = None,
        version: int = 1,
    ) -> Op:
        """An op that is in no subgraph yet."""
        codes, builtin = self.model.operatorCodes, getattr(self.schema.BuiltinOperator, name)
        index = next((i for i, code in enumerate(codes) if code.builtinCode == builtin), len(codes))
        if index == len(codes):
            short = min(builtin, _LAST_SHORT_CODE)
            codes.append(self.schema.OperatorCodeT(short, builtinCode=builtin))
        codes[index].version = max(codes[index].version, version)
        op = self.schema.OperatorT(index, list(inputs), list(outputs))
        if options is not None:
            kind = type(options).__name__.removesuffix("T")
            op.builtinOptionsType = getattr(self.schema.BuiltinOptions, kind)
            op.builtinOptions = options
        return op

    def replace(self, graph: Subgraph, op: Op, new: Sequence[Op]) -> None:
        index = graph.operators.index(op)
        graph.operators[index : index + 1] = new

    def compact(self) -> None:
        """Drops unused tensors, buffers and op codes. It renumbers the rest, so it comes last."""
        model = self.model
        drop_unused_tensors(model)
        holders = [*(t for graph in model.subgraphs for t in graph.tensors), *model.metadata]
        model.buffers, numbers = kept(model.buffers, [0, *(holder.buffer for holder in holders)])
        for holder in holders:
            holder.buffer = numbers[holder.buffer]
        ops = [op for _, op in self.operators()]
        model.operatorCodes, numbers = kept(model.operatorCodes, (op.opcodeIndex for op in ops))
        for op in ops:
            op.opcodeIndex = numbers[op.opcodeIndex]
