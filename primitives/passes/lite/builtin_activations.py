"""Elu, softmax and log-softmax -> the one TFLite builtin for each.

    select(x > 0, x, expm1(select(x > 0, 0, x)))            -> fused.elu
    e / sum(e), where e = exp(x - max(x)), over rows        -> fused.softmax
    s - log(sum(exp(s))), where s = x - max(x), over rows   -> fused.log_softmax

These are the definitions. The inner select of Elu changes only what the outer one discards.
"""

from collections.abc import Sequence

from ...ir import Editor, Node, Value, is_static, matches, producer, scalar_of
from ...ir.profiles import LITE
from ..layers.softmax import reduces_rows, softmax


@matches("select_n", dtype="float32")
def elu(edit: Editor, node: Node) -> Value | None:
    if len(node.inputs) != 3:
        return None
    positive, curve, x = node.inputs
    test, power = producer(positive, "gt"), producer(curve, "expm1")
    if not (test and power and test.inputs[0] is x and scalar_of(test.inputs[1]) == 0):
        return None
    safe = producer(power.inputs[0], "select_n")
    is_elu = power.inputs[0] is x or (safe and safe.inputs[0] is positive and safe.inputs[1] is x)
    return edit.fused("fused.elu", [x]) if is_elu and x.shape == node.output.shape else None


@matches("sub", dtype="float32")
def log_softmax(edit: Editor, node: Node) -> Value | None:
    if _drifts(node.output):
        return None
    shift, logarithm = producer(node.inputs[0], "sub"), producer(node.inputs[1], "log")
    view = logarithm and producer(logarithm.inputs[0], "reshape")
    total = view and producer(view.inputs[0], "reduce_sum")
    power = total and producer(total.inputs[0], "exp")
    if not (shift and view and power and power.inputs[0] is shift.output):
        return None
    x, largest = shift.inputs
    if not reduces_rows(view.output, "reduce_sum", power.output):
        return None
    return edit.fused("fused.log_softmax", [x]) if reduces_rows(largest, "reduce_max", x) else None


@matches("div")
def short_softmax(edit: Editor, node: Node) -> Value | Sequence[Value] | None:
    return None if _drifts(node.output) else softmax(edit, node)


def _drifts(x: Value) -> bool:
    """Whether a row is too long for the builtin, which adds its terms in turn."""
    return x.ndim > 0 and is_static(x.shape[-1]) and x.shape[-1] > LITE.longest_row


PATTERNS = (short_softmax, elu, log_softmax)
