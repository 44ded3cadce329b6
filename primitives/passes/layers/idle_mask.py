"""where(mask, x, fill) -> x, on each call whose mask hides nothing.

That is the usual case for the padding mask of a single request, and for the bounds check of an
embedding lookup. Testing the small mask costs far less than a pass over x.

The test runs on every call, and any other mask takes the select, so no value changes.
"""

from ...ir import Editor, Node, Value, matches
from ...ir.cost import is_small, size_per_example

_SMALLER = 64  # how many times smaller than x the mask must be; a causal mask is larger


@matches("select_n", dtype="float32")
def skip(edit: Editor, node: Node) -> Value | None:
    (mask, *cases), shape = node.inputs, node.output.shape
    if mask.dtype != "bool" or len(cases) != 2 or edit.is_fixed(mask) or is_small(shape):
        return None
    if size_per_example(mask.shape) * _SMALLER > size_per_example(shape):
        return None
    for keeps, (x, fill) in ((False, cases), (True, cases[::-1])):
        if x.shape == shape and not fill.ndim:
            idle = edit.apply(lambda mask, keeps=keeps: (mask if keeps else ~mask).all(), mask)
            return edit.fused("fused.masked", [x, fill, mask, idle], keeps=keeps)
    return None
