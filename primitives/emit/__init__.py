"""Turning the graph into TensorFlow ops: the interpreter, and what rules are written with.

The names here serve any rule. The other modules hold what a few families of rules share.
"""

from .context import Context, Declined
from .emulation import BOOL, HALF
from .kernel import computing_dtype, jax_rule, register_forms, tf_kernel, tf_kernels
from .registry import RULES, one_to_one, pointwise, rule

__all__ = [
    "BOOL",
    "HALF",
    "RULES",
    "Context",
    "Declined",
    "computing_dtype",
    "jax_rule",
    "one_to_one",
    "pointwise",
    "register_forms",
    "rule",
    "tf_kernel",
    "tf_kernels",
]
