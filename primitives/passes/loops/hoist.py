"""loop(lambda s: f(s, g(a))) -> b = g(a); loop(lambda s: f(s, b)).

A plain node that reads nothing from the step gives the same result each time. It has no effect and
cannot fail, so it is harmless even before a loop that takes no step.
"""

from ...ir import Graph, Node, is_plain


def hoist_invariants(graph: Graph) -> None:
    for loop, scope in graph.loops():
        scope.insert_before(loop, [node for body in loop.bodies for node in _take_invariants(body)])


def _take_invariants(body: Graph) -> list[Node]:
    varying = set(body.inputs)
    taken, kept = [], []
    for node in body.nodes:
        if is_plain(node) and varying.isdisjoint(node.inputs):
            taken.append(node)
        else:
            kept.append(node)
            varying.update(node.outputs)
    body.nodes = kept
    return taken
