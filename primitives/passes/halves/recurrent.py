"""h @ w -> concatenate([h @ w1, h @ w2]), for the one large product in a recurrent layer's step.

oneDNN wakes its threads for every product whose weights exceed a core's cache, at each step again.
Two halves run side by side instead, and each stays in the cache of its core.
"""

from ...ir import Editor, Graph, Node, Pattern, Value
from .cuts import Cut, take_half

# Fewer weights fit the cache whole, and with more the wake-up no longer counts.
_WEIGHT_COUNTS = range(2**18, 2**22)


def pattern_for(graph: Graph) -> Pattern:
    lone: set[Node] = set()
    for loop, _ in graph.loops():
        products = [node for node in loop.bodies[-1].nodes if node.op == "dot_general"]
        lone.update(products if len(products) == 1 else ())
    return lambda edit, node: _halve(edit, node) if node in lone else None


def _halve(edit: Editor, node: Node) -> Value | None:
    (h, weights), (summed, _) = node.inputs, node.params["dimension_numbers"]
    if (h.ndim, weights.ndim, tuple(summed[1]), node.output.ndim) != (2, 2, (0,), 2):
        return None
    rows, columns = node.output.shape
    if not edit.can_rearrange(weights) or weights.known_size not in _WEIGHT_COUNTS or columns % 2:
        return None
    cut = Cut(1, columns // 2)
    halves = [
        edit.copy(node, [h, take_half(edit, weights, cut, half)], (rows, cut.run))
        for half in range(2)
    ]
    return edit.concatenate(halves, 1)
