"""dynamic_update_slice(state, ...) in a loop -> fused.update_in_place, which spares a copy.

The general rule's TensorScatterUpdate always copies its operand on a CPU. The other op reuses the
buffer, but only when TensorFlow finds that nothing else holds it, so no reader sees the change.
"""

from ...ir import Aval, Graph
from ...ir.cost import is_small


def update_in_place(graph: Graph) -> None:
    for loop, _ in graph.loops():
        state = set(loop.bodies[-1].inputs)
        for node in loop.bodies[-1].nodes:
            if node.op == "dynamic_update_slice" and node.inputs[0] in state:
                state.add(node.output)
                if _suits(node.output.aval):
                    node.op, node.primitive = "fused.update_in_place", None


def _suits(aval: Aval) -> bool:
    return aval.dtype in ("float32", "bfloat16") and aval.ndim <= 7 and not is_small(aval.shape)
