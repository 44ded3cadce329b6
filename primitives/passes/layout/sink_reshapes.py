"""f(reshape(a), b) -> reshape(f(a, reshape(b))), for elementwise f.

A reshape is free, but it parts a matrix product from its bias and activation, which Grappler fuses
only when they touch. Moved downstream, it meets the next layer's reshape and the two cancel.

A reshape keeps the order of the elements. `regroup` gives each other operand the shape in which it
meets the same elements as before, and where there is none, nothing moves.
"""

from jax2tf._base.types import Shape

from ...ir import Editor, Node, Value, behind, is_elementwise, matches, producer, regroup
from ..layers.mean import take_mean

_WORTH_REACHING = ("dot_general", "conv_general_dilated", "fused.mean", "fused.layer_norm")


def through_elementwise(edit: Editor, node: Node) -> Value | None:
    if not is_elementwise(node.op) or len(node.outputs) != 1:
        return None
    shape = node.output.shape
    # Matrices first: a residual stream that takes their shape fuses with each product.
    for operand in sorted(node.inputs, key=lambda value: behind(value, "reshape").ndim):
        view = producer(operand, "reshape")
        if not view or operand.shape != shape or edit.is_fixed(operand) or edit.is_settled(operand):
            continue
        source = view.inputs[0]
        if source.op not in _WORTH_REACHING and not is_elementwise(source.op):
            continue
        if source.ndim > 2 and any(_is_matrix(edit, v, shape) for v in node.inputs):
            continue
        shapes = [
            source.shape if value is operand else regroup(value.shape, shape, source.shape)
            for value in node.inputs
        ]
        operands = [edit.reshape(v, s) for v, s in zip(node.inputs, shapes) if s is not None]
        if len(operands) == len(shapes):
            with edit.settled(value for value in operands if value is not source):
                result = edit.copy(node, operands, source.shape)
            return edit.reshape(result, shape)
    return None


def _is_matrix(edit: Editor, value: Value, shape: Shape) -> bool:
    """Whether the value was computed as this matrix, so that a reshape would stop a fusion."""
    is_computed = value.op != "reshape" and not edit.is_fixed(value)
    return is_computed and value.ndim == 2 and value.shape == shape


def through_statistics(edit: Editor, node: Node) -> Value | None:
    """Only gives per-row statistics back their last axis, as the layer norm pattern expects."""
    views = [view for value in node.inputs if (view := producer(value, "reshape"))]
    if views and all(view.inputs[0].shape == (*view.output.shape, 1) for view in views):
        return through_elementwise(edit, node)
    return None


@matches("fused.mean")
def through_row_mean(edit: Editor, node: Node) -> Value | None:
    if not (view := producer(node.inputs[0], "reshape")):
        return None
    (x,) = view.inputs
    if node.params["axes"] != (node.output.ndim - 1,) or x.shape[-1:] != view.output.shape[-1:]:
        return None
    return edit.reshape(take_mean(edit, x, (x.ndim - 1,)), node.output.shape)


PATTERNS = (through_elementwise, through_row_mean)
