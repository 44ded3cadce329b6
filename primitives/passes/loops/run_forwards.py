"""scan(f, xs, reverse=True) -> rev(scan(f, rev(xs))), for a runtime that stacks results in turn.

ONNX's loop appends each step's row, whatever position the step gives it.
"""

from jax import lax

from ...ir import Graph, Node, Value, inline, trace


def run_forwards(graph: Graph) -> None:
    for scan, holder in graph.loops():
        carried = scan.params.get("carried", 0)
        if scan.op != "scan" or not scan.params["reverse"] or len(scan.outputs) == carried:
            continue
        before: list[Node] = []
        after: list[Node] = []
        scan.params = scan.params | {"reverse": False}
        scan.inputs[carried:] = [_reversed(x, scan, before) for x in scan.inputs[carried:]]
        for index, stack in enumerate(scan.outputs[carried:], carried):
            scan.outputs[index] = Value(stack.aval, scan)
            _reversed(scan.outputs[index], scan, after)
            after[-1].outputs, stack.node = [stack], after[-1]  # its readers stay as they are
        position = holder.nodes.index(scan)
        holder.nodes[position : position + 1] = [*before, scan, *after]


def _reversed(x: Value, scan: Node, nodes: list[Node]) -> Value:
    jaxpr, _ = trace(lambda x: lax.rev(x, [0]), [x.aval])
    return inline(jaxpr, [x], nodes, scan.site)[0]
