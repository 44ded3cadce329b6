"""Calls that run the user's Python code on actual values."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import tensorflow as tf

from jax2tf._base.dtypes import is_differentiable
from jax2tf._base.errors import ConversionError
from jax2tf._base.types import Tensors

from ..transforms.derivatives import conjugate
from .callee import as_array
from .tape import Tape
from .transfer import eager_scope, to_array, to_tensor

type FlatCallable = Callable[..., tuple[Tensors, Any]]


def call_eagerly(fn: FlatCallable, arrays: Sequence[Any]) -> tuple[list[jax.Array], Any]:
    with eager_scope():
        results, tree = fn(*map(to_tensor, arrays))
        return list(map(to_array, results)), tree


def call_on_tape(fn: FlatCallable, arrays: Sequence[Any]) -> tuple[list[jax.Array], Any]:
    """One call with reverse derivatives of any order, for a function that can't be traced."""
    tape: Any = None
    tree = None

    def flat_fn(*tensors: tf.Tensor) -> Tensors:
        nonlocal tree
        results, tree = fn(*tensors)
        return results

    def evaluate(order: int, args: Sequence[Any]) -> list[jax.Array]:
        nonlocal tape
        if any(isinstance(arg, jax.core.Tracer) for arg in args):
            raise ConversionError(
                "call_tf: a function that reads its tensors' values in Python has no derivative "
                "under jit or vmap. Put that code in a tf.py_function."
            )
        with eager_scope():
            tensors = [to_tensor(as_array(arg)) for arg in args]
            if tape is None:
                tape = Tape(flat_fn, tensors, conjugate)
            return list(map(to_array, tape.derivative(order, tensors[len(arrays) :])))

    return _derivative(evaluate, 0)(*arrays), tree


def _derivative(evaluate: Callable[..., list[jax.Array]], order: int) -> Callable[..., Any]:
    """The derivative of this order, as a function of the arguments and all the cotangents."""

    def backward(args: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        given = filter(_has_derivative, cotangents)
        grads = iter(_derivative(evaluate, order + 1)(*args, *given))
        return tuple(next(grads) if _has_derivative(arg) else None for arg in args)

    call = jax.custom_vjp(lambda *args: evaluate(order, args))
    call.defvjp(lambda *args: (_derivative(evaluate, order)(*args), args), backward)
    return call


def _has_derivative(value: Any) -> bool:
    return is_differentiable(jax.typeof(value).dtype)
