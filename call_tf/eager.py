"""Calls that run the user's Python code on actual values."""

from collections.abc import Callable, Sequence

import jax
import tensorflow as tf

from jax2tf._base.dtypes import is_differentiable
from jax2tf._base.errors import ConversionError
from jax2tf._base.types import Tensors

from .state.tape import Tape
from .tracing.callee import as_array
from .tracing.transfer import eager_scope, to_array, to_tensor
from .types import Array


def call_eagerly(fn: Callable[..., Tensors], arrays: Sequence[Array]) -> list[jax.Array]:
    with eager_scope():
        return list(map(to_array, fn(*map(to_tensor, arrays))))


def call_on_tape(fn: Callable[..., Tensors], arrays: Sequence[Array]) -> list[jax.Array]:
    """One call with reverse derivatives of any order, for a function that can't be traced."""
    tape: Tape | None = None

    def evaluate(order: int, args: Sequence[Array]) -> list[jax.Array]:
        nonlocal tape
        if any(isinstance(arg, jax.core.Tracer) for arg in args):
            raise ConversionError(
                "call_tf: a function that reads its tensors' values in Python has no derivative "
                "under jit or vmap. Put that code in a tf.py_function."
            )
        with eager_scope():
            tensors = [to_tensor(as_array(arg)) for arg in args]
            if tape is None:
                tape = Tape(fn, tensors, tf.math.conj)  # JAX's cotangents are the conjugates
            return list(map(to_array, tape.derivative(order, tensors[len(arrays) :])))

    return _derivative(evaluate, 0)(*arrays)


def _derivative(
    evaluate: Callable[..., list[jax.Array]], order: int
) -> Callable[..., list[jax.Array]]:
    """The derivative of this order, as a function of the arguments and all the cotangents."""

    def backward(args: Sequence[Array], cotangents: Sequence[Array]) -> tuple[Array | None, ...]:
        given = filter(_has_derivative, cotangents)
        grads = iter(_derivative(evaluate, order + 1)(*args, *given))
        return tuple(next(grads) if _has_derivative(arg) else None for arg in args)

    call = jax.custom_vjp(lambda *args: evaluate(order, args))
    call.defvjp(lambda *args: (_derivative(evaluate, order)(*args), args), backward)
    return call


def _has_derivative(value: Array) -> bool:
    return is_differentiable(jax.typeof(value).dtype)
