"""e / sum(e), where e = exp(x - max(x)), over the last axis -> fused.softmax(x).

That is the definition, provided that both reductions run along the rows of those very values.
"""

from collections.abc import Sequence

from ...ir import Editor, Node, Value, behind, matches, producer
from ...ir.cost import is_small


@matches("div")
def large_softmax(edit: Editor, node: Node) -> Value | Sequence[Value] | None:
    return None if is_small(node.output.shape) else softmax(edit, node)


@matches("div", dtype="float32")
def softmax(edit: Editor, node: Node) -> Value | None:
    powers, total = node.inputs
    exponential = producer(powers, "exp")
    shift = exponential and producer(exponential.inputs[0], "sub")
    if not shift or not reduces_rows(total, "reduce_sum", powers):
        return None
    x, largest = shift.inputs
    return edit.fused("fused.softmax", [x]) if reduces_rows(largest, "reduce_max", x) else None


def reduces_rows(value: Value, op: str, x: Value) -> bool:
    reduction = producer(behind(value, "reshape"), op)
    return (
        reduction is not None
        and reduction.inputs[0] is x
        and tuple(reduction.params["axes"]) == (x.ndim - 1,)
        and value.shape in ((*x.shape[:-1], 1), ())
    )
