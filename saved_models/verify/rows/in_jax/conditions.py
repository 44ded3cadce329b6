"""Proving that a check fails for a batch exactly if it fails for one of its rows alone."""

from collections.abc import Callable

import numpy as np

from jax2tf.primitives.ir.graph import Value

from ..facts import SHARED, Fact, Rows

_SAME_TRUTH = ("convert_element_type", "broadcast_in_dim", "copy", "reshape", "squeeze", "stage")


def is_any_of_rows(value: Value, fact: Callable[[Value], Fact], *, negated: bool = False) -> bool:
    """Whether each element, or its negation, is the `or` of what the rows would give alone."""
    if fact(value) == SHARED:
        return True
    node = value.node
    if node is None or any(operand.dtype != np.bool for operand in node.inputs):
        return False
    either, both = ("and", "or") if negated else ("or", "and")
    if node.op == f"reduce_{either}" and isinstance(rows := fact(node.inputs[0]), Rows):
        return rows.axis in node.params["axes"]
    if node.op == "not":
        return is_any_of_rows(node.inputs[0], fact, negated=not negated)
    is_masked = node.op == both and SHARED in map(fact, node.inputs)
    if is_masked or node.op in (either, f"reduce_{either}", *_SAME_TRUTH):
        return all(is_any_of_rows(operand, fact, negated=negated) for operand in node.inputs)
    return False
