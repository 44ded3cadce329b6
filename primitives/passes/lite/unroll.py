"""A short scan -> its steps, one after another.

LiteRT leaves XNNPACK several times in each step of a loop, and copies the stacked results each
time. The steps of an unrolled loop are one XNNPACK graph, and share their packed weights.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from ...ir import Graph, Node, Value, inline, is_static, trace

# The converter takes a few milliseconds for each.
_MAX_NODES = 3000


def unroll_short_scans(graph: Graph) -> None:
    """Unrolls the outermost scans whose bodies are straight, as far as the budget goes."""
    pending, graph.nodes, room = graph.nodes, [], _MAX_NODES
    replaced: dict[Value, Value] = {}
    for node in pending:
        _replace_reads(node, replaced)
        if (size := _unrolled_size(node)) and size <= room:
            room -= size
            replaced.update(zip(node.outputs, _unroll(node, graph.nodes), strict=True))
        else:
            graph.nodes.append(node)
    graph.outputs = [replaced.get(value, value) for value in graph.outputs]


def _unrolled_size(node: Node) -> int | None:
    if node.op != "scan" or not is_static(node.params["length"]):
        return None
    steps = node.bodies[0].nodes
    if any(step.bodies or step.has_effects for step in steps):
        return None
    return node.params["length"] * max(len(steps), 1)


def _replace_reads(node: Node, replaced: dict[Value, Value]) -> None:
    node.inputs = [replaced.get(value, value) for value in node.inputs]
    for body in node.bodies:
        body.outputs = [replaced.get(value, value) for value in body.outputs]
        for inner in body.nodes:
            _replace_reads(inner, replaced)


def _unroll(scan: Node, nodes: list[Node]) -> list[Value]:
    def apply(fn: Callable[..., Any], inputs: Sequence[Value]) -> list[Value]:
        return inline(trace(fn, [value.aval for value in inputs])[0], inputs, nodes, scan.site)

    (body,), carried = scan.bodies, scan.params["carried"]
    order = -1 if scan.params["reverse"] else 1
    state = scan.inputs[:carried]
    sequences = [apply(jnp.unstack, [value]) for value in scan.inputs[carried:]]
    results = []
    for step in range(scan.params["length"])[::order]:
        own = dict(zip(body.inputs, [*state, *(rows[step] for rows in sequences)], strict=True))
        for node in body.nodes:
            copy = dataclasses.replace(node, inputs=[own.get(x, x) for x in node.inputs])
            own.update(zip(node.outputs, copy.produce([x.aval for x in node.outputs])))
            nodes.append(copy)
        outputs = [own.get(value, value) for value in body.outputs]
        state = outputs[:carried]
        results.append(outputs[carried:])
    stacks = [apply(lambda *rows: jnp.stack(rows), rows) for rows in zip(*results[::order])]
    return [*state, *(stack for (stack,) in stacks)]
