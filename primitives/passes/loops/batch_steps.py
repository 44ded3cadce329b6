"""scan(lambda c, x: f(c, x @ w), xs) -> scan(f, xs @ w).

A recurrent layer's input projection does not depend on the carry, so one large product before the
loop can do the work of a small one in every step.

That product is JAX's own `vmap` of the step's, and its other operand is the same in every step.
"""

import functools

import jax

from ...ir import VIEWS, Graph, Node, Value, inline, is_plain, trace
from ...ir.evaluate import bind

_MAX_GROWTH = 16  # all the steps' products are held at once, so bound their size by the input's


def batch_steps(graph: Graph) -> None:
    for loop, scope in graph.loops():
        if loop.op == "scan":
            scope.insert_before(loop, _move_products(loop))


def _move_products(scan: Node) -> list[Node]:
    """Returns the nodes that must now come before the scan."""
    before: list[Node] = []
    (body,), carried = scan.bodies, scan.params["carried"]
    sequences = dict(zip(body.inputs[carried:], scan.inputs[carried:]))
    varying = {*body.inputs, *(value for node in body.nodes for value in node.outputs)}

    def whole_sequence(value: Value) -> Value:
        if value not in sequences:
            assert value.node
            axes = [0 if operand in varying else None for operand in value.node.inputs]
            operands = [whole_sequence(v) if v in varying else v for v in value.node.inputs]
            batched = jax.vmap(functools.partial(bind, value.node), axes)
            jaxpr, _ = trace(batched, [operand.aval for operand in operands])
            (sequences[value],) = inline(jaxpr, operands, before, value.node.site)
        return sequences[value]

    def is_input(value: Value) -> bool:
        node = value.node
        return value in sequences or bool(
            node and node.op in VIEWS and is_plain(node) and is_input(node.inputs[0])
        )

    for node in list(body.nodes):
        operands = [value for value in node.inputs if value in varying]
        if node.op != "dot_general" or len(operands) != 1 or not is_input(operands[0]):
            continue
        if _is_compact(node, operands[0]):
            scan.inputs.append(whole_sequence(node.output))
            body.inputs.append(node.output)
            body.nodes.remove(node)
            node.output.node = None
    return before


def _is_compact(product: Node, operand: Value) -> bool:
    symbolic = {d for d in product.output.shape if not isinstance(d, int)}
    growth_is_bounded = product.output.known_size <= _MAX_GROWTH * operand.known_size
    return symbolic <= set(operand.shape) and growth_is_bounded
