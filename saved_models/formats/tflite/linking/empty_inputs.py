"""Failing a call that would give a convolution an empty image.

XNNPACK then leaves the result's sizes unset, and crashes the process in a later call. It does so
while it plans its memory, before any op runs, so the guard is an op that fails even earlier.
"""

from collections.abc import Collection

import numpy as np

from .editor import Editor, Subgraph

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")


def convolves(edit: Editor, graph: Subgraph) -> bool:
    return any(
        edit.name(op) in _CONVOLUTIONS or any(convolves(edit, body) for body in edit.bodies(op))
        for op in graph.operators
    )


def refuse_empty(edit: Editor, graph: Subgraph, tensor: int, axes: Collection[int]) -> None:
    """Counts from 1 up to the size of each axis, which LiteRT does as soon as it knows shapes."""
    schema, name = edit.schema, "must_not_be_empty"

    def number(value: int) -> int:
        return edit.add_constant(graph, np.array(value, np.int32), name)

    def result(*shape: int) -> int:
        like = schema.TensorT(list(shape), schema.TensorType.INT32, name=name, hasRank=True)
        return edit.add_tensor(graph, like)

    sizes = result(len(graph.tensors[tensor].shape))
    options = schema.ShapeOptionsT(schema.TensorType.INT32)
    guard = [edit.new_operator("SHAPE", [tensor], [sizes], options)]
    for axis in axes:
        size = result()
        guard += [
            edit.new_operator("GATHER", [sizes, number(axis)], [size], schema.GatherOptionsT()),
            edit.new_operator("RANGE", [number(1), size, number(1)], [result(0)]),
        ]
    graph.operators[:0] = guard
