"""sum(x, axes) / count -> fused.mean(x, axes), keeping the reduced axes as ones.

The count must be a constant that equals the number of summed elements. A mean may then be taken in
two stages, since every partial mean has as many elements as the others.
"""

import math

from ...ir import Editor, Node, Value, behind, matches, producer, scalar_of


@matches("div", dtype="float32")
def mean(edit: Editor, node: Node) -> Value | None:
    total, count = node.inputs
    reduction = producer(behind(total, "reshape"), "reduce_sum")
    if not reduction or not scalar_of(count):
        return None
    (x,), axes = reduction.inputs, tuple(sorted(reduction.params["axes"]))
    size = math.prod(x.shape[i] for i in axes)
    if not isinstance(size, int) or size != scalar_of(count):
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
