"""Turning the graph into TensorFlow ops: the interpreter, and what rules are written with.

The names here serve any rule. The other modules hold what a few families of rules share.
"""

from .context import Context, Declined
from .emulation import BOOL, HALF
from .kernel import (
    Arrays,
    computing_dtype,
    defined_by_jax,
    jax_rule,
    register_forms,
    tf_kernel,
    tf_kernels,
)
from .registry import RULES, one_to_one, pointwise, pointwise_table, rule

__all__ = [
    "BOOL",
    "HALF",
    "RULES",
    "Arrays",
    "Context",
    "Declined",
    "computing_dtype",
    "defined_by_jax",
    "jax_rule",
    "one_to_one",
    "pointwise",
    "pointwise_table",
    "register_forms",
    "rule",
    "tf_kernel",
    "tf_kernels",
]
