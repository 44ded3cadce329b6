"""Primitives that are defined by a function of simpler ones."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from jax.extend import core
from jax.interpreters import mlir

from .exports import stock_lowering

_MODULES = {
    "bcoo": "jax.experimental.sparse.bcoo",
    "bcsr": "jax.experimental.sparse.bcsr",
    "scaled": "jax._src.lax.scaled_dot",
}
_LOWERS_A_FUNCTION = mlir.lower_fun(abs).__code__


def definition(name: str) -> Callable[..., Any]:
    """The function of the primitive's operands and parameters."""
    return getattr(importlib.import_module(_MODULES[name.partition("_")[0]]), f"_{name}_impl")


def lowered_function(primitive: core.Primitive) -> Callable[..., Any] | None:
    """What `jax.jit` traces for the primitive on a CPU, if `mlir.lower_fun` made its rule."""
    rule = stock_lowering(primitive, "cpu")
    if getattr(rule, "__code__", None) is not _LOWERS_A_FUNCTION:
        return None
    return inspect.getclosurevars(rule).nonlocals["fun"]
