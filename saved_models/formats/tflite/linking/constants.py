"""Bringing each weight, as a constant, to the op that uses it. Only then are its kernels fast.

op(w)                  -> the result, computed now
WHILE(x, w), IF(x, w)  -> WHILE(x), IF(x), with w a constant of their subgraphs
"""

import copy
import dataclasses
import math
from collections.abc import Hashable, Sequence

import numpy as np

from jax2tf._base.errors import import_extra

from ..flatbuffer import write_model
from ..tables import ABSENT, Op, Tensor
from .editor import Editor, Subgraph

_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_MAX_GROWTH = 2  # enough for padding, but not for a broadcast


def propagate_weights(edit: Editor) -> None:
    propagation = _Propagation(edit, {})
    for signature in edit.model.signatureDefs:
        propagation.run(edit.model.subgraphs[signature.subgraphIndex])


@dataclasses.dataclass
class _Propagation:
    edit: Editor
    folded: dict[Hashable, list[int]]  # buffers, which the signatures then share

    def run(self, graph: Subgraph) -> None:
        for op in list(graph.operators):
            if not any(self.edit.is_weight(graph, tensor) for tensor in op.inputs):
                continue
            if self.edit.bodies(op):
                self._sink(graph, op)
            elif self._is_foldable(graph, op) and (buffers := self._fold(graph, op)):
                weight = next(graph.tensors[t] for t in op.inputs if self.edit.is_weight(graph, t))
                for tensor, buffer in zip(op.outputs, buffers, strict=True):
                    graph.tensors[tensor].buffer = buffer
                    graph.tensors[tensor].name = weight.name + b";" + graph.tensors[tensor].name
                self.edit.replace(graph, op, [])

    def _sink(self, graph: Subgraph, op: Op) -> None:
        is_loop = self.edit.name(op) == "WHILE"
        first = 0 if is_loop else 1  # after the predicate
        bodies = self._own_bodies(op)
        for position, operand in reversed(list(enumerate(op.inputs[first:]))):
            if not self.edit.is_weight(graph, operand):
                continue
            weight = graph.tensors[operand]
            if is_loop:
                if bodies[1].outputs[position] != bodies[1].inputs[position]:
                    continue  # the loop changes it
                del bodies[1].outputs[position]
                _make_constant(graph, op.outputs.pop(position), weight)
            for body in bodies:
                _make_constant(body, body.inputs.pop(position), weight)
            del op.inputs[first + position]
        for body in bodies:
            self.run(body)

    def _own_bodies(self, op: Op) -> list[Subgraph]:
        """The op's subgraphs, or copies of those that another op calls too."""
        subgraphs = self.edit.model.subgraphs
        called = [body for _, other in self.edit.operators() for body in self.edit.bodies(other)]
        op.builtinOptions = options = copy.copy(op.builtinOptions)
        for field, index in list(vars(options).items()):
            if called.count(subgraphs[index]) > 1:
                setattr(options, field, len(subgraphs))
                subgraphs.append(copy.deepcopy(subgraphs[index]))
        return self.edit.bodies(op)

    def _is_foldable(self, graph: Subgraph, op: Op) -> bool:
        operands = [tensor for tensor in op.inputs if tensor != ABSENT]
        return (
            all(self.edit.is_constant(graph, tensor) for tensor in operands)
            and all(_has_fixed_shape(graph, tensor) for tensor in op.outputs)
            and _size(graph, op.outputs) <= _MAX_GROWTH * _size(graph, operands)
        )

    def _fold(self, graph: Subgraph, op: Op) -> list[int]:
        """The buffers of the op's results, or none if LiteRT cannot compute them."""
        edit, name = self.edit, self.edit.name(op)
        if name in _RESHAPES:
            return [graph.tensors[op.inputs[0]].buffer]
        if name == "TRANSPOSE":  # as a view
            order = edit.model.buffers[graph.tensors[op.inputs[1]].buffer].data.view(np.int32)
            return [edit.add_buffer(edit.array(graph, op.inputs[0]).transpose(order))]
        tensors = [graph.tensors[tensor] for tensor in (*op.inputs, *op.outputs)]
        key = (
            name,
            repr(op.builtinOptions and vars(op.builtinOptions)),
            *((tensor.type, repr(tensor.shape)) for tensor in tensors),
            *(tensor.buffer for tensor in tensors[: len(op.inputs)]),
        )
        if key not in self.folded:
            self.folded[key] = list(map(edit.add_buffer, _evaluate(edit, graph, op)))
        return self.folded[key]


def _make_constant(graph: Subgraph, tensor: int, weight: Tensor) -> None:
    graph.tensors[tensor].shape, graph.tensors[tensor].shapeSignature = weight.shape, None
    graph.tensors[tensor].buffer, graph.tensors[tensor].name = weight.buffer, weight.name


def _has_fixed_shape(graph: Subgraph, tensor: int) -> bool:
    sizes = graph.tensors[tensor].shapeSignature
    return graph.tensors[tensor].hasRank and (sizes is None or -1 not in sizes)


def _size(graph: Subgraph, tensors: Sequence[int]) -> int:
    return sum(math.prod(map(int, graph.tensors[tensor].shape)) for tensor in tensors)


def _evaluate(edit: Editor, graph: Subgraph, op: Op) -> list[np.ndarray]:
    """Runs a model of this one op."""
    schema, litert = edit.schema, import_extra("ai_edge_litert.interpreter", "tflite")
    alone = schema.SubGraphT(list(map(copy.copy, graph.tensors)), [], op.outputs, [copy.copy(op)])
    model = copy.copy(edit.model)
    model.subgraphs, model.signatureDefs, model.metadata = [alone], [], []
    Editor(model).compact()
    plain = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    try:
        interpreter = litert.Interpreter(
            model_content=write_model(model), experimental_op_resolver_type=plain
        )
        interpreter.allocate_tensors()
        interpreter.invoke()
        return [interpreter.get_tensor(tensor) for tensor in alone.outputs]
    except RuntimeError, ValueError:  # the check of the whole file names the equation
        return []
