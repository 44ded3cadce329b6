"""`vmap` rules: TensorFlow's vectorizer where it is faithful, and otherwise a loop."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import tensorflow as tf
from jax.interpreters import batching

from jax2tf._base.errors import ShapeError
from jax2tf._base.graphs.walk import BRANCHES, LOOPS
from jax2tf._base.types import Shape, Tensors
from jax2tf._compat.jax.primitives import is_staging

from ..primitive import call, call_p, tangent, tangent_p
from ..tracing.function import TfFunction, derived
from ..types import Array, Effect, Outputs
from . import tf_gradients
from .shapes import result_shapes

type Axes = Sequence[int | None]

# The vectorizer loses custom gradients, and turns the others into loops that XLA can't compile.
_LOOP_INSTEAD = ("IdentityN", "Stateless", "TensorList", "Xla", "VarHandleOp", *LOOPS, *BRANCHES)
_KEPT_BATCH_SIZES = 8


def _batch_call(
    args: Sequence[Array], axes: Axes, *, function: TfFunction, effect: Effect, graph: bool
) -> tuple[Sequence[Array], list[int]]:
    args, mapped, size = _to_front(args, axes)
    vectorized = _vectorizer(function)(mapped, size)
    if vectorized is None:
        loop = _python_map if _needs_values(function, size) else jax.lax.map
        results = _each_row(loop, lambda row: call(function, row, effect, graph), args, mapped)
    else:
        results = call(vectorized, args, effect, graph)
    return results, [0] * len(results)


def _batch_tangent(
    args: Sequence[Array],
    axes: Axes,
    *,
    function: TfFunction,
    wrt: tuple[int, ...],
    outputs: Outputs,
    **_: object,
) -> tuple[Sequence[Array], list[int]]:
    args, mapped, size = _to_front(args, axes)
    count = len(function.in_avals)
    is_jacobian = not any(mapped[:count]) and not function.is_symbolic
    if is_jacobian and tf_gradients.goes_by_rows(function, wrt, outputs):
        tangents = [
            arg if has_rows else jax.lax.broadcast(arg, [size])
            for arg, has_rows in zip(args[count:], mapped[count:])
        ]
        return _through_jacobian(function, args[:count], tangents, wrt, outputs), [0] * len(outputs)
    # An argument and its tangent have one shape, so if either has a batch axis then both get one.
    pairs = [(i, j) for j, i in enumerate(wrt, count) if mapped[i] != mapped[j]]
    grown = {i for pair in pairs for i in pair if not mapped[i]}
    vectorized = _vectorizer(function)(tuple(mapped[i] or i in grown for i in range(count)), size)
    if vectorized is None:
        results = _each_row(
            jax.lax.map, lambda row: tangent(function, row, wrt, outputs), args, mapped
        )
    else:
        args = [jax.lax.broadcast(arg, [size]) if i in grown else arg for i, arg in enumerate(args)]
        results = tangent(vectorized, args, wrt, tuple((i, (size, *s)) for i, s in outputs))
    return results, [0] * len(results)


def _through_jacobian(
    function: TfFunction,
    args: Sequence[Array],
    tangents: Sequence[Array],
    wrt: tuple[int, ...],
    outputs: Outputs,
) -> list[jax.Array]:
    """Finds the Jacobian's rows once for a whole batch of tangents."""
    backward = tf_gradients.vjp(function, wrt, outputs)
    zeros = {i: jnp.zeros(shape, function.out_dtypes[i]) for i, shape in outputs}

    def tangents_of(position: int, shape: Shape) -> jax.Array:
        def entries(index: jax.Array) -> jax.typing.ArrayLike:
            zero = zeros[position]
            unit = zero.ravel().at[index].set(1).reshape(shape)
            row = call(backward, [*args, *{**zeros, position: unit}.values()])
            products = (
                jnp.tensordot(t, r, r.ndim, precision="highest") for t, r in zip(tangents, row)
            )
            return sum(product.real.astype(zero.dtype) for product in products)

        columns = jax.lax.map(entries, jnp.arange(math.prod(shape)))
        return columns.T.reshape(tangents[0].shape[0], *shape)

    return [tangents_of(*output) for output in outputs]


def _needs_values(function: TfFunction, size: Any) -> bool:
    """Whether only actual calls can show the results' shapes, and those can be made now."""
    if is_staging() or size == 0:
        return False
    try:
        result_shapes(function)
    except ShapeError:
        return True
    return False


def _to_front(args: Sequence[Array], axes: Axes) -> tuple[list[Array], tuple[bool, ...], Any]:
    """The arguments with their batch axes first, which of them have one, and its size."""
    moved = [arg if axis is None else jnp.moveaxis(arg, axis, 0) for arg, axis in zip(args, axes)]
    mapped = tuple(axis is not None for axis in axes)
    return moved, mapped, moved[mapped.index(True)].shape[0]


def _each_row[T, R](
    loop: Callable[..., list[R]],
    fn: Callable[[list[T]], list[R]],
    args: Sequence[T],
    mapped: Sequence[bool],
) -> list[R]:
    """Calls `fn` on all the arguments, while `loop` goes through the rows of the mapped ones."""

    def step(rows: Sequence[T]) -> list[R]:
        remaining = iter(rows)
        return fn([next(remaining) if has_rows else arg for arg, has_rows in zip(args, mapped)])

    return loop(step, list(itertools.compress(args, mapped)))


def _python_map(step: Callable[..., list[jax.Array]], batches: Sequence[Array]) -> list[jax.Array]:
    return list(map(jnp.stack, zip(*map(step, zip(*batches)))))


@derived
def _vectorizer(function: TfFunction) -> Callable[[tuple[bool, ...], Any], TfFunction | None]:
    return functools.lru_cache(_KEPT_BATCH_SIZES)(functools.partial(_vectorize, function))


def _vectorize(function: TfFunction, mapped: tuple[bool, ...], size: Any) -> TfFunction | None:
    """The function of whole batches, or None if it has to be a loop."""
    summary = function.summary
    if (
        jax.export.is_symbolic_dim(size)
        or size == 0
        # Grappler confuses the shapes of empty arrays between the vectorizer's reshapes.
        or any(0 in aval.shape for aval in function.in_avals)
        or function.is_symbolic
        or not summary.only_reads
        or any(op_type.startswith(_LOOP_INSTEAD) for op_type in summary.op_types)
        or not all(t.shape.is_fully_defined() for t in function.concrete.structured_outputs)
    ):
        return None

    def build(*args: tf.Tensor) -> Tensors:
        loop = functools.partial(tf.vectorized_map, fallback_to_while_loop=False)
        return _each_row(loop, lambda row: function.build(*row), args, mapped)

    avals = [
        jax.ShapeDtypeStruct((size, *aval.shape), aval.dtype) if has_rows else aval
        for aval, has_rows in zip(function.in_avals, mapped)
    ]
    shapes = [(size, *tensor.shape) for tensor in function.concrete.structured_outputs]
    vectorized = function.variant(build, avals, shapes)
    try:
        looped = vectorized.summary.op_types.intersection(LOOPS)
    except Exception:  # the vectorizer has no one way to say that it lacks a rule
        return None
    return None if looped else vectorized


batching.primitive_batchers[call_p] = _batch_call
batching.primitive_batchers[tangent_p] = _batch_tangent
