"""where(mask, x, fill) -> x, on each call whose mask hides nothing.

That is the usual case for the padding mask of a single request, and for the bounds check of an
embedding lookup. Testing the small mask costs far less than a pass over x.
"""

from ...ir import Editor, Node, Value, matches
from ...ir.cost import is_small, size_per_example

_SMALLER = 64  # how many times smaller than x the mask must be; a causal mask is larger


@matches("select_n")
def skip(edit: Editor, node: Node) -> Value | None:
    if node.inputs[0].dtype != "bool" or len(node.inputs) != 3:
        return None
    (mask, *cases), shape = node.inputs, node.output.shape
    if node.output.dtype != "float32" or edit.is_fixed(mask) or is_small(shape):
        return None
    if size_per_example(mask.shape) * _SMALLER > size_per_example(shape):
        return None
    for keeps, (x, fill) in enumerate((cases, cases[::-1])):
        if x.shape == shape and not fill.ndim:
            idle = edit.apply(lambda mask, keeps=keeps: (mask if keeps else ~mask).all(), mask)
            return edit.fused("fused.masked", [x, fill, mask, idle], keeps=bool(keeps))
    return None
