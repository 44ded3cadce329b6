"""(x - mean(x)) / sqrt(var(x) + eps) * scale + offset, over the last axis -> fused.layer_norm.

The variance may be mean((x - m)^2) or mean(x^2) - m^2, and the rest may be multiplied out in any
order. Each part is expanded and compared term by term, so only the rounding can differ.
"""

import math

import numpy as np

from ...ir import Editor, Node, Value, both_orders, constant, matches, producer, scalar_of
from ...ir.algebra import ancestors, equal, expand, term
from ...ir.cost import is_small
from ...ir.profiles import EXECUTOR


@matches("mul", "div", "add", "sub", dtype="float32")
def layer_norm(edit: Editor, node: Node) -> Value | None:
    for root in ancestors(node.output):
        if root.node and root.op in ("rsqrt", "sqrt") and (found := _moments(root.node.inputs[0])):
            x, mean, epsilon = found
            affine = _scale_and_offset(node.output, x, mean, root)
            suits = not is_small(x.shape) and x.shape[-1] <= EXECUTOR.longest_row
            if affine is not None and x.shape == node.output.shape and suits:
                return _build(edit, x, *affine, epsilon)
    return None


@matches("mul", "add")
def absorb_affine(edit: Editor, node: Node) -> Value | None:
    """Takes in a scale, and then an offset, that are applied to a finished norm."""
    for y, other in both_orders(node):
        norm = producer(y, "fused.layer_norm")
        if norm and _is_per_feature(other, y) and other.dtype == node.output.dtype:
            x, scale, offset = norm.inputs
            feature = edit.reshape(other, scale.shape)
            if _is_all(offset, 0) and node.op == "add":
                return edit.copy(norm, [x, scale, feature], x.shape)
            if _is_all(offset, 0) and _is_all(scale, 1):
                return edit.copy(norm, [x, feature, offset], x.shape)
    return None


@matches("fused.layer_norm")
def flatten_rows(edit: Editor, node: Node) -> Value | None:
    if node.output.ndim == 2:
        return None
    x, *affine = node.inputs
    rows = edit.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return edit.reshape(edit.copy(node, [rows, *affine], rows.shape), x.shape)


def _moments(shifted: Value) -> tuple[Value, Value, float] | None:
    """x, its mean and eps, if `shifted` is var(x) + eps."""
    if not (addition := producer(shifted, "add")):
        return None
    variance, epsilon = sorted(addition.inputs, key=lambda value: value.constant is not None)
    if scalar_of(epsilon) is None or not scalar_of(epsilon) > 0:
        return None
    if (floor := producer(variance, "fused.clip")) and floor.params == {"low": 0, "high": math.inf}:
        variance = floor.inputs[0]
    means = {value: rows for value in ancestors(variance) if (rows := _row_mean_of(value))}
    for second, squares in means.items():
        for m in (*means, *ancestors(squares)):
            if not (x := _row_mean_of(m)):
                continue
            found = expand(squares, {x, m})
            centred = {term(x, x): 1, term(x, m): -2, term(m, m): 1}
            in_two_passes = variance is second and equal(found, centred)
            in_one_pass = equal(found, {term(x, x): 1}) and equal(
                expand(variance, {second, m}), {term(second): 1, term(m, m): -1}
            )
            if in_two_passes or in_one_pass:
                return x, m, scalar_of(epsilon)
    return None


def _row_mean_of(value: Value) -> Value | None:
    node = producer(value, "fused.mean")
    return node.inputs[0] if node and node.params["axes"] == (value.ndim - 1,) else None


def _scale_and_offset(
    y: Value, x: Value, mean: Value, root: Value
) -> tuple[Value | None, Value | None] | None:
    """The g and b, each optional, for which y = (x - mean) / deviation * g + b."""
    found = expand(y, {x, mean, root})
    inverse = {(root, 1 if root.op == "rsqrt" else -1)}
    others = {value for t in found for value, _ in t} - {x, mean, root}
    if len(others) > 2 or not all(_is_per_feature(value, x) for value in others):
        return None
    for scale in (None, *others):
        offsets = others - {scale}
        factor = inverse | (term(scale) if scale else set())
        wanted = {term(x) | factor: 1, term(mean) | factor: -1} | {term(b): 1 for b in offsets}
        if len(offsets) < 2 and equal(found, wanted):
            return scale, next(iter(offsets), None)
    return None


def _is_per_feature(value: Value, x: Value) -> bool:
    return value.shape == (*[1] * (x.ndim - 1), x.shape[-1])


def _is_all(value: Value, number: float) -> bool:
    return value.constant is not None and bool((value.constant == number).all())


def _build(
    edit: Editor, x: Value, scale: Value | None, offset: Value | None, epsilon: float
) -> Value:
    features = x.shape[-1:]
    affine = [
        edit.reshape(given, features) if given else constant(np.full(features, default, x.dtype))
        for given, default in ((scale, 1), (offset, 0))
    ]
    return edit.fused("fused.layer_norm", [x, *affine], epsilon=epsilon)


PATTERNS = (absorb_affine, layer_norm)
