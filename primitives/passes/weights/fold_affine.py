"""(conv(x, w) + b) * s + t -> conv(x, w * s) + (b * s + t), and the same for matrix products.

With frozen weights the new kernel and bias are computed at export, so an inference batch norm or
an attention scale costs nothing. The bias then becomes a BiasAdd, which Grappler fuses.

A product is linear in each output channel of its weights, so only the rounding changes. A constant
scale that is zero or not finite is left alone.
"""

import numpy as np
from jax import lax

from ...ir import Editor, Node, Value, both_orders, matches, producer


def _output_axis(y: Value) -> int | None:
    """The axis of the weights that becomes y's last, if y is a convolution or a 2-D product."""
    if conv := producer(y, "conv_general_dilated"):
        numbers = conv.params["dimension_numbers"]
        return numbers.rhs_spec[0] if numbers.out_spec[1] == y.ndim - 1 else None
    if (dot := producer(y, "dot_general")) and [v.ndim for v in (*dot.inputs, y)] == [2, 2, 2]:
        (_, summed), (batch, _) = dot.params["dimension_numbers"]
        return None if batch else 1 - summed[0]
    return None


def _is_per_channel(value: Value, y: Value) -> bool:
    return all(size == 1 for size in value.shape[:-1]) and value.dtype == y.dtype


def _split_bias(edit: Editor, y: Value) -> tuple[Value, Value | None]:
    if addition := producer(y, "add"):
        product, bias = addition.inputs
        if _is_per_channel(bias, y) and edit.is_fixed(bias) and product.shape == y.shape:
            return product, bias
    return y, None


@matches("add", "sub", "mul", "div", dtype="float32")
def fold(edit: Editor, node: Node) -> Value | None:
    y, other = node.inputs
    if edit.is_fixed(y) and node.op in ("add", "mul"):
        y, other = other, y
    product, bias = _split_bias(edit, y)
    axis = _output_axis(product)
    if axis is None or y.shape != node.output.shape or edit.is_shared(y) or edit.is_shared(product):
        return None
    if not edit.is_fixed(other) or not _is_per_channel(other, y):
        return None
    assert node.primitive and product.node

    if node.op in ("add", "sub"):
        if bias:
            return edit.arithmetic(lax.add_p, product, edit.arithmetic(node.primitive, bias, other))
        shift = edit.arithmetic(lax.neg_p, other) if node.op == "sub" else other
        return None if node.inputs == [y, shift] else edit.arithmetic(lax.add_p, y, shift)

    x, weights = product.node.inputs
    if not edit.is_own_weight(weights) or weights.dtype != y.dtype:
        return None
    known = other.constant
    if known is not None and not (np.isfinite(known) & (known != 0)).all():
        return None
    channels = other.shape[-1] if other.ndim else 1
    scale = edit.reshape(other, [channels if i == axis else 1 for i in range(weights.ndim)])
    scaled = edit.copy(product.node, [x, edit.arithmetic(node.primitive, weights, scale)], y.shape)
    if not bias:
        return scaled
    return edit.arithmetic(lax.add_p, scaled, edit.arithmetic(node.primitive, bias, other))


@matches("add", dtype="float32")
def bias_add(edit: Editor, node: Node) -> Value | None:
    for y, bias in both_orders(node):
        fits = _is_per_channel(bias, y) and bias.shape[-1:] == y.shape[-1:]
        if fits and _output_axis(y) is not None and _output_axis(bias) is None:
            return edit.fused("fused.bias_add", [y, edit.reshape(bias, y.shape[-1:])])
    return None
