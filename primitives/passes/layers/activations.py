"""Gelu and hard swish, however they are written -> one fused op each.

    x * (1 + erf(x / sqrt(2))) / 2, or the same with erfc     -> fused.gelu
    x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2   -> fused.tanh_gelu
    x * clip(x + 3, 0, 6) / 6                                 -> fused.hard_swish

Each is `outer(x, f(inner(x)))` for polynomials `outer` and `inner`, so comparing coefficients
proves the match.
"""

import math
from collections.abc import Iterator, Mapping

from ...ir import Editor, Node, Value, matches
from ...ir.algebra import Polynomial, ancestors, equal, expand, term

_ROOT_HALF = math.sqrt(0.5)
_TANH_SCALE = math.sqrt(2 / math.pi)


def _forms(
    x: Value, f: Value, params: Mapping[str, object]
) -> Iterator[tuple[str, Polynomial, Polynomial]]:
    """The activations that could be built on `f`, with their inner and outer polynomials."""
    half_sum = {term(x): 0.5, term(x, f): 0.5}
    match f.op:
        case "erf":
            yield "fused.gelu", {term(x): _ROOT_HALF}, half_sum
        case "erfc":
            yield "fused.gelu", {term(x): -_ROOT_HALF}, {term(x, f): 0.5}
        case "tanh":
            cubic = {term(x): _TANH_SCALE, term(x, x, x): 0.044715 * _TANH_SCALE}
            yield "fused.tanh_gelu", cubic, half_sum
        case "fused.clip" if params == {"low": 0, "high": 6}:
            yield "fused.hard_swish", {term(x): 1, term(): 3}, {term(x, f): 1 / 6}


@matches("mul", "div", dtype="float32")
def activation(edit: Editor, node: Node) -> Value | None:
    for f in ancestors(node.output):
        if not f.node or f.op not in ("erf", "erfc", "tanh", "fused.clip"):
            continue
        argument = f.node.inputs[0]
        for x in ancestors(argument):
            for op, inner, outer in _forms(x, f, f.node.params):
                if (
                    x.shape == node.output.shape
                    and equal(expand(argument, {x}), inner)
                    and equal(expand(node.output, {x, f}), outer)
                ):
                    return edit.fused(op, [x])
    return None
