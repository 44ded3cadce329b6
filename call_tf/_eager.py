"""Calls that run the user's Python code on actual values."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import tensorflow as tf

from jax2tf._call_tf._callee import as_array
from jax2tf._call_tf._derivatives import NoDerivativeError, conjugate
from jax2tf._call_tf._transfer import eager_scope, to_array, to_tensor
from jax2tf._dtypes import is_differentiable

type Tensors = list[tf.Tensor]
type FlatFunction = Callable[..., tuple[Tensors, Any]]


def call_eagerly(fn: FlatFunction, arrays: Sequence[Any]) -> tuple[list[jax.Array], Any]:
    with eager_scope():
        results, tree = fn(*map(to_tensor, arrays))
        return list(map(to_array, results)), tree


def call_on_tape(
    fn: FlatFunction, arrays: Sequence[Any], *, strict: bool = True
) -> tuple[list[jax.Array], Any]:
    """A call with reverse derivatives, for a function that can't be traced.

    A `strict` one has to have a gradient. Higher derivatives run the function again.
    """
    trees, pulls = [], []

    def taped(*tensors: tf.Tensor) -> tuple[Tensors, Any]:
        results, tree, pull = _record(fn, tensors, strict)
        pulls.append(pull)
        return results, tree

    def forward(*args: Any) -> tuple[list[jax.Array], Any]:
        if _has_tracers(args):
            results, tree = call_on_tape(fn, args, strict=strict)
        else:
            results, tree = call_eagerly(taped, list(map(as_array, args)))
        trees.append(tree)
        return results, args

    def pull_anew(*tensors: tf.Tensor) -> tuple[Tensors, None]:
        return _record(fn, tensors[: len(arrays)], strict)[2](*tensors[len(arrays) :])

    def backward(args: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        given = list(map(as_array, cotangents))
        if _has_tracers([*args, *given]) or not pulls:
            grads, _ = call_on_tape(pull_anew, [*args, *given], strict=False)
        else:
            grads, _ = call_eagerly(pulls[-1], given)
        return tuple(grad if is_differentiable(grad.dtype) else None for grad in grads)

    call = jax.custom_vjp(lambda *args: forward(*args)[0])
    call.defvjp(forward, backward)
    return call(*arrays), trees[-1]


def _has_tracers(values: Sequence[Any]) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def _record(
    fn: FlatFunction, tensors: Sequence[tf.Tensor], strict: bool
) -> tuple[Tensors, Any, FlatFunction]:
    """The function's results and their tree, and its pullback."""
    sources = {i: tf.identity(t) for i, t in enumerate(tensors) if is_differentiable(t.dtype)}
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(sources)
        results, tree = fn(*(sources.get(i, tensor) for i, tensor in enumerate(tensors)))

    def pull(*cotangents: tf.Tensor) -> tuple[Tensors, None]:
        pairs = [pair for pair in zip(results, cotangents) if is_differentiable(pair[0].dtype)]
        given = [tf.cast(conjugate(cotangent), result.dtype) for result, cotangent in pairs]
        grads = tape.gradient([result for result, _ in pairs], sources, given) if pairs else {}
        found = {i: conjugate(tf.convert_to_tensor(g)) for i, g in grads.items() if g is not None}
        if strict and pairs and not found:
            raise NoDerivativeError("a function whose results leave TensorFlow's ops")
        return [found[i] if i in found else tf.zeros_like(t) for i, t in enumerate(tensors)], None

    return results, tree, pull
