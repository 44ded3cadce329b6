"""One buffer for equal weights, and one for a matrix and its transpose.

`FULLY_CONNECTED` reads a matrix by rows and `BATCH_MATMUL` by columns. The first is preferred, as
it takes a bias and an activation, and has more quantized kernels.
"""

import collections
from collections.abc import Hashable

import numpy as np

from ..tables import Op
from .dense import to_dense_layer
from .editor import Editor, Subgraph

_SAMPLE = 64


def share_weights(edit: Editor) -> None:
    stored = _Stored(edit)
    products = {op: graph for graph, op in edit.operators() if _is_product(edit, graph, op)}
    # Any other op needs its weight in the layout that it has now.
    for graph, op in edit.operators():
        for tensor in op.inputs[:1] if op in products else op.inputs:
            if edit.is_weight(graph, tensor):
                graph.tensors[tensor].buffer = stored.add(edit.array(graph, tensor))
    for op, graph in products.items():
        matrix = edit.array(graph, op.inputs[1])
        rows = matrix if op.builtinOptions.adjY else matrix.T  # one for each output
        by_rows = stored.find(rows) is not None or stored.find(rows.T) is None
        matrix = rows if by_rows else rows.T
        op.inputs[1] = edit.add_tensor(
            graph, graph.tensors[op.inputs[1]], shape=list(matrix.shape), buffer=stored.add(matrix)
        )
        if by_rows:
            to_dense_layer(edit, graph, op)
        else:
            op.builtinOptions.adjY = False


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

    def add(self, array: np.ndarray) -> int:
        if (buffer := self.find(array)) is None:
            buffer = self._edit.add_buffer(array)
            self._by_sample[_sample(array)].append(buffer)
        return buffer


def _sample(array: np.ndarray) -> Hashable:
    places = np.linspace(0, array.size - 1, _SAMPLE, dtype=np.intp)
    return array.dtype, array.size, array.flat[places].tobytes()


def _has_same_bytes(one: np.ndarray, other: np.ndarray) -> bool:
    if one.__array_interface__ == other.__array_interface__:
        return True
    bits = f"u{one.itemsize}"
    return np.array_equal(one.view(bits), other.view(bits))


def _is_product(edit: Editor, graph: Subgraph, op: Op) -> bool:
    """Whether the op multiplies rows by a float matrix that is a weight."""
    if edit.name(op) != "BATCH_MATMUL" or op.builtinOptions.adjX:
        return False
    matrix = graph.tensors[op.inputs[1]]
    is_float = matrix.type == edit.schema.TensorType.FLOAT32
    return edit.is_weight(graph, op.inputs[1]) and len(matrix.shape) == 2 and is_float
