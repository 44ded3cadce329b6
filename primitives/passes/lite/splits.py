"""split(x, sizes) -> a slice for each part, since XNNPACK lacks the op that a split becomes."""

import itertools
from collections.abc import Sequence

from ...ir import Editor, Node, Value, is_static, matches


@matches("split", dtype="float32")
def split_by_slicing(edit: Editor, node: Node) -> Sequence[Value] | None:
    (x,), axis, sizes = node.inputs, node.params["axis"], node.params["sizes"]
    if not all(map(is_static, sizes)):
        return None
    return [
        edit.slice(x, [start if i == axis else 0 for i in range(x.ndim)], part.shape)
        for start, part in zip(itertools.accumulate(map(int, sizes), initial=0), node.outputs)
    ]
