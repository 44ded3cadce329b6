"""Moves out of a loop whatever is the same on every step."""

from ...ir import Graph, Node, is_plain


def hoist_invariants(graph: Graph) -> None:
    nodes: list[Node] = []
    for node in graph.nodes:
        for body in node.bodies:
            hoist_invariants(body)
            if node.op != "cond":
                nodes += _take_invariants(body)
        nodes.append(node)
    graph.nodes = nodes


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
