"""Writes into a loop's large state without copying it on every step.

The general rule's TensorScatterUpdate always copies its operand on a CPU. This op doesn't, but the
converters to other runtimes don't know it, and XLA takes it only at a constant position.
"""

from typing import Any

from ...ir import LOOPS, Graph
from ...ir.cost import is_small


def update_in_place(graph: Graph) -> None:
    for loop in graph.walk():
        if loop.op not in LOOPS:
            continue
        state = set(loop.bodies[-1].inputs)
        for node in loop.bodies[-1].nodes:
            if node.op == "dynamic_update_slice" and node.inputs[0] in state:
                state.add(node.output)
                if _suits(node.output.aval):
                    node.op, node.primitive = "fused.update_in_place", None


def _suits(aval: Any) -> bool:
    return aval.dtype in ("float32", "bfloat16") and aval.ndim <= 7 and not is_small(aval.shape)
