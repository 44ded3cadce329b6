"""One buffer for equal weights, and one for a matrix and its transpose.

`FULLY_CONNECTED` reads a matrix by rows and `BATCH_MATMUL` by columns. The first is preferred, as
it takes a bias and an activation, and has more quantized kernels.
"""

import collections
from collections.abc import Hashable

import numpy as np

from .editor import ABSENT, Editor, Op, Subgraph

_KEEPS_RANK = 5  # the version of FULLY_CONNECTED that can
_SAMPLE = 64


def share_weights(edit: Editor) -> None:
    for graph, op in edit.operators():
        if _is_product(edit, graph, op, "BATCH_MATMUL") and not op.builtinOptions.adjX:
            _to_fully_connected(edit, graph, op)
    stored = _Stored(edit)
    uses = [(g, op, tensor) for g, op in edit.operators() for tensor in op.inputs]
    layers = {op: graph for graph, op, _ in uses if _is_product(edit, graph, op, "FULLY_CONNECTED")}
    # Any other op needs its weight in the layout that it has now.
    for graph, op, tensor in uses:
        if edit.is_weight(graph, tensor) and (op not in layers or tensor != op.inputs[1]):
            stored.add(graph, tensor)
    for op, graph in layers.items():
        matrix = edit.array(graph, op.inputs[1])
        if stored.find(matrix) is None and (other := stored.find(matrix.T)) is not None:
            _to_batch_matmul(edit, graph, op, other)
        else:
            stored.add(graph, op.inputs[1])


class _Stored:
    """The buffers that stay, by their bytes."""

    def __init__(self, edit: Editor) -> None:
        self._edit = edit
        self._by_sample = collections.defaultdict[Hashable, list[int]](list)

    def find(self, array: np.ndarray) -> int | None:
        for buffer in self._by_sample[_sample(array)]:
            other = self._edit.model.buffers[buffer].data.reshape(array.shape)
            if _has_same_bytes(array, other):
                return buffer
        return None

    def add(self, graph: Subgraph, weight: int) -> None:
        array, tensor = self._edit.array(graph, weight), graph.tensors[weight]
        if (buffer := self.find(array)) is None:
            self._by_sample[_sample(array)].append(tensor.buffer)
        else:
            tensor.buffer = buffer


def _sample(array: np.ndarray) -> Hashable:
    places = np.linspace(0, array.size - 1, _SAMPLE, dtype=np.intp)
    return array.dtype, array.size, array.flat[places].tobytes()


def _has_same_bytes(one: np.ndarray, other: np.ndarray) -> bool:
    if one.__array_interface__ == other.__array_interface__:
        return True
    bits = f"u{one.itemsize}" if one.itemsize <= 8 else f"V{one.itemsize}"
    return np.array_equal(one.view(bits), other.view(bits))


def _is_product(edit: Editor, graph: Subgraph, op: Op, name: str) -> bool:
    """Whether the op has this name, and multiplies by a float matrix."""
    if edit.name(op) != name or not edit.is_weight(graph, op.inputs[1]):
        return False
    matrix = graph.tensors[op.inputs[1]]
    return len(matrix.shape) == 2 and matrix.type == edit.schema.TensorType.FLOAT32


def _to_fully_connected(edit: Editor, graph: Subgraph, op: Op) -> None:
    x, weight = op.inputs
    if not op.builtinOptions.adjY:
        matrix = edit.array(graph, weight).T
        shape, buffer = list(matrix.shape), edit.add_buffer(matrix)
        weight = edit.add_tensor(graph, graph.tensors[weight], shape=shape, buffer=buffer)
    is_stack = len(graph.tensors[x].shape) != 2
    options = edit.schema.FullyConnectedOptionsT(keepNumDims=is_stack)
    version = _KEEPS_RANK if is_stack else 1
    layer = edit.new_operator("FULLY_CONNECTED", [x, weight, ABSENT], op.outputs, options, version)
    edit.replace(graph, op, [layer])


def _to_batch_matmul(edit: Editor, graph: Subgraph, op: Op, transposed: int) -> None:
    """The same layer, from the buffer that holds its matrix's transpose."""
    x, weight, bias = [*op.inputs, ABSENT][:3]
    (result,), activation = op.outputs, op.builtinOptions.fusedActivationFunction
    like, shape = graph.tensors[result], graph.tensors[weight].shape[::-1]
    name, ops = like.name.decode(), []
    if not op.builtinOptions.keepNumDims and graph.tensors[x].shape[1:] != shape[:1]:
        sizes = edit.add_constant(graph, np.int32([-1, shape[0]]), f"{name}/sizes")
        rows = edit.add_tensor(graph, like, name=f"{name}/rows", shape=[like.shape[0], shape[0]])
        if like.shapeSignature is not None:
            graph.tensors[rows].shapeSignature = [like.shapeSignature[0], shape[0]]
        ops.append(edit.new_operator("RESHAPE", [x, sizes], [rows]))
        x = rows
    matrix = edit.add_tensor(graph, graph.tensors[weight], shape=shape, buffer=transposed)
    product = edit.new_operator(
        "BATCH_MATMUL", [x, matrix], [result], edit.schema.BatchMatMulOptionsT()
    )
    ops.append(product)
    if bias != ABSENT or activation:
        if bias == ABSENT:
            bias = edit.add_constant(graph, np.zeros(1, np.float32), f"{name}/zero")
        product.outputs = [edit.add_tensor(graph, like, name=f"{name}/product")]
        options = edit.schema.AddOptionsT(activation)
        ops.append(edit.new_operator("ADD", [*product.outputs, bias], [result], options))
    edit.replace(graph, op, ops)
