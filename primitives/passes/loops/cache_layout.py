"""Carries a key-value cache through a loop in the layout that attention reads it in.

A cache of (batch, time, head, feature) would otherwise be transposed whole on every step. The
transposes added here sink through the update and cancel, leaving one before the loop and one after.

Each is added together with its inverse, so every reader still sees the layout that it had.
"""

from collections.abc import Mapping, Sequence

from jax import lax

from ...ir import LOOPS, UPDATES, Graph, Node, Value, inline, inverse, trace


def lay_out_caches(graph: Graph) -> None:
    readers = graph.readers()
    nodes: list[Node] = []
    for node in graph.nodes:
        after: list[Node] = []
        if node.op in LOOPS:
            body = node.bodies[-1]
            for index in range(node.params.get("carried", len(body.inputs))):
                if order := _read_order(body.inputs[index], body.outputs[index], readers):
                    _carry_transposed(node, index, order, nodes, after)
        nodes += [node, *after]
    graph.nodes = nodes


def _read_order(
    old: Value, new: Value, readers: Mapping[Value, Sequence[Node | None]]
) -> list[int] | None:
    """The order that puts batch axes first for the product that reads an updated carry."""
    if not new.node or new.op not in UPDATES or new.node.inputs[0] is not old:
        return None
    for reader in readers[new]:
        if reader and reader.op == "dot_general":
            batch = reader.params["dimension_numbers"][1][reader.inputs.index(new)]
            order = [*batch, *(axis for axis in range(new.ndim) if axis not in batch)]
            return order if order != sorted(order) else None
    return None


def _carry_transposed(
    loop: Node, index: int, order: list[int], before: list[Node], after: list[Node]
) -> None:
    loop.inputs[index] = _transpose(loop.inputs[index], order, before)
    step, aval = loop.bodies[-1], loop.inputs[index].aval
    step.outputs[index] = _transpose(step.outputs[index], order, step.nodes)
    for body in loop.bodies:
        first: list[Node] = []
        original, body.inputs[index] = body.inputs[index], Value(aval)
        _define(original, _transpose(body.inputs[index], inverse(order), first))
        body.nodes = first + body.nodes
    original, loop.outputs[index] = loop.outputs[index], Value(aval, loop)
    _define(original, _transpose(loop.outputs[index], inverse(order), after))


def _transpose(x: Value, order: list[int], nodes: list[Node]) -> Value:
    return inline(trace(lambda x: lax.transpose(x, order), [x.aval])[0], [x], nodes)[0]


def _define(value: Value, by: Value) -> None:
    """Makes `value` the result of the node that gave `by`, so that its readers need no change."""
    assert by.node
    by.node.outputs, value.node = [value], by.node
