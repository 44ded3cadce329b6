"""Knowing the Python functions that Equinox calls back. Equinox itself is never imported."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def error_messages(function: Callable[..., Any]) -> list[str] | None:
    """If this is the callback with which `eqx.error_if` raises, the message for each index."""
    if not _is_defined_in("equinox._errors", function):
        return None
    variables = inspect.getclosurevars(function)
    error = sys.modules["equinox._errors"]._EquinoxRuntimeError
    raises = any(value is error for value in variables.globals.values())
    return list(map(str, variables.nonlocals["msgs"])) if raises else None


def only_observes(function: Callable[..., Any]) -> bool:
    """Whether this is the callback of `eqx.debug.store_dce`, which returns its operand."""
    return _is_defined_in("equinox.debug._dce", function)


def _is_defined_in(name: str, function: Callable[..., Any]) -> bool:
    module = sys.modules.get(name)
    return module is not None and getattr(function, "__globals__", None) is vars(module)
