"""sum(x, axes) / count -> mean(x, axes), keeping the reduced axes as ones."""

import math

from ...ir import Editor, Node, Value, matches, producer, scalar_of


@matches("div", dtype="float32")
def mean(edit: Editor, node: Node) -> Value | None:
    total, count = node.inputs[0], scalar_of(node.inputs[1])
    if view := producer(total, "reshape"):
        total = view.inputs[0]
    if not count or not (reduction := producer(total, "reduce_sum")):
        return None
    (x,), axes = reduction.inputs, tuple(sorted(reduction.params["axes"]))
    if not isinstance(size := math.prod(x.shape[i] for i in axes), int) or size != count:
        return None
    return edit.reshape(take_mean(edit, x, axes), node.output.shape)


@matches("fused.mean")
def in_two_stages(edit: Editor, node: Node) -> Value | None:
    """Group norm's axes lie on both sides of a kept one, for which TensorFlow would transpose x."""
    (x,), axes = node.inputs, node.params["axes"]
    last_kept = max((i for i in range(x.ndim) if i not in axes and x.shape[i] != 1), default=-1)
    outer, inner = tuple(i for i in axes if i < last_kept), tuple(i for i in axes if i > last_kept)
    if all(x.shape[i] == 1 for i in outer) or all(x.shape[i] == 1 for i in inner):
        return None
    return take_mean(edit, take_mean(edit, x, outer), inner)


def take_mean(edit: Editor, x: Value, axes: tuple[int, ...]) -> Value:
    shape = [1 if i in axes else size for i, size in enumerate(x.shape)]
    return edit.fused("fused.mean", [x], shape, axes=axes)
