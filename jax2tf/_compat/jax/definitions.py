"""Primitives that JAX itself defines by a function of simpler ones."""

import importlib
from collections.abc import Callable
from typing import Any

_MODULES = {
    "bcoo": "jax.experimental.sparse.bcoo",
    "bcsr": "jax.experimental.sparse.bcsr",
    "scaled": "jax._src.lax.scaled_dot",
}


def definition(name: str) -> Callable[..., Any]:
    """The function of the primitive's operands and parameters."""
    return getattr(importlib.import_module(_MODULES[name.partition("_")[0]]), f"_{name}_impl")
