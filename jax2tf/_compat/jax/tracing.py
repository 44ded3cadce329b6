"""JAX's tracing caches, and the comparisons that Python code makes of symbolic sizes."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple, Protocol

import jax
from jax._src import core, dispatch, util
from jax._src.export.shape_poly import _DimExpr
from jax._src.lax import slicing


def forget_traces() -> None:
    """Makes JAX run each Python function again, and so see what it closes over now.

    Unlike `jax.clear_caches`, this spares the programs that `jax.jit` has compiled.
    """
    for cache in list(util._caches):
        if cache is not dispatch.xla_primitive_callable:
            cache.cache_clear()


class Question(NamedTuple):
    """Whether `size == 0`, or whether `size >= 0`."""

    size: Any
    is_equality: bool


class Observer(Protocol):
    # The two symbolic sizes that JAX's own code last compared and could not tell to be equal.
    last_unequal: tuple[Any, ...]

    def compared(self, question: Question, answer: bool, frame: FrameType) -> bool:
        """Gets JAX's answer to a question from outside JAX, and gives the answer to use."""

    def hashed(self, size: Any, frame: FrameType) -> None: ...

    def wanted(self, size: Any, number: int) -> None:
        """JAX's own code has found that a symbolic size need not be this number."""


# The question behind each operator, and whether the result is the opposite of its answer.
_OPERATORS: dict[str, tuple[Callable[..., Question], bool]] = {
    "__eq__": (lambda a, b: Question(a - b, True), False),
    "__ne__": (lambda a, b: Question(a - b, True), True),
    "__ge__": (lambda a, b: Question(a - b, False), False),
    "__lt__": (lambda a, b: Question(a - b, False), True),
    "__le__": (lambda a, b: Question(b - a, False), False),
    "__gt__": (lambda a, b: Question(b - a, False), True),
    "__bool__": (lambda a: Question(a, True), True),
}
_patching = threading.RLock()
# Each comparison in these must hold, or there is no such slice.
_SLICE_RULES = (slicing._slice_shape_rule.__code__, slicing._dynamic_slice_shape_rule.__code__)


@contextlib.contextmanager
def observing_sizes(observer: Observer) -> Iterator[None]:
    """Shows `observer` what this thread does with symbolic sizes."""
    thread = threading.get_ident()

    def is_observed(caller: FrameType) -> bool:
        module = caller.f_globals.get("__name__", "")
        return not module.startswith(("jax.", "jax2tf.")) and threading.get_ident() == thread

    def compare(name: str, original: Any, size: Any, *other: Any) -> bool:
        caller = sys._getframe(1)
        try:
            result = original(size, *other) if original else True
        except jax.errors.InconclusiveDimensionOperation:
            is_limit = name == "__le__" and caller.f_code in _SLICE_RULES
            if is_limit and threading.get_ident() == thread:
                # `table[:size]` fails on these same two.
                observer.last_unequal = (core.min_dim(size, *other), size)
            raise
        if not is_observed(caller):
            if name == "__eq__" and not result and threading.get_ident() == thread:
                if isinstance(other[0], int):
                    observer.wanted(size, other[0])
                elif isinstance(other[0], _DimExpr) and other[0].scope is size.scope:
                    observer.last_unequal = (size, *other)
            return result
        if not all(_is_comparable(size, value) for value in other):
            return result
        ask, is_opposite = _OPERATORS[name]
        question = ask(size, *(int(x) if isinstance(x, float) else x for x in other))
        return observer.compared(question, result != is_opposite, caller) != is_opposite

    def hashed(original: Any, size: Any) -> int:
        if is_observed(caller := sys._getframe(1)):
            observer.hashed(size, caller)
        return original(size)

    with _patching, contextlib.ExitStack() as stack:
        for name in (*_OPERATORS, "__hash__"):
            original = vars(_DimExpr).get(name)
            if original:
                stack.callback(setattr, _DimExpr, name, original)
            else:
                stack.callback(delattr, _DimExpr, name)
            method = hashed if name == "__hash__" else functools.partial(compare, name)
            setattr(_DimExpr, name, functools.partial(method, original))
        yield


def _is_comparable(size: Any, other: Any) -> bool:
    if jax.export.is_symbolic_dim(other):
        return other.scope is size.scope
    return core.is_constant_dim(other) or (isinstance(other, float) and other.is_integer())
