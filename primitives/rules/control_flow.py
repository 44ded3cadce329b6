"""Branches and loops. Their bodies arrive in `ctx.bodies`, with constant operands bound."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import tensorflow as tf
from jax import lax

from jax2tf._base.dtypes import physical_shape, tensor_spec
from jax2tf._base.types import Tensors

from ..emit import Context, rule
from ..ir import Aval, Dim


@rule("cond")
def _cond(ctx: Context, index: tf.Tensor) -> Tensors:
    # Two-way branches only, since TFLite has no Case.
    def choose(low: int, high: int) -> Tensors:
        if high - low == 1:
            return ctx.bodies[low]()
        middle = (low + high) // 2
        return tf.nest.flatten(
            tf.cond(index < middle, lambda: choose(low, middle), lambda: choose(middle, high))
        )

    return choose(0, len(ctx.bodies))


@rule("while")
def _while(ctx: Context, *initial: tf.Tensor) -> Tensors:
    test, step = ctx.bodies
    shapes = [tensor_spec(aval).shape for aval in ctx.out_avals]
    # The test runs at the end of the body, so that it runs once per step when it is batched too.
    (running,) = test(*initial)
    batched = running.shape.rank > 0

    def advance(running: tf.Tensor, *state: tf.Tensor) -> Tensors:
        new = step(*state)
        if batched:  # under vmap, the members that have finished keep their state
            new = [_keep_finished(ctx, running, *pair) for pair in zip(new, state, ctx.out_avals)]
        elif ctx.target.overwrites_loop_state:
            new = _copy_moved(ctx, running, new, state)
        return [*test(*new), *new]

    return _loop(
        lambda running, *_: tf.reduce_any(running) if batched else running,
        advance,
        [running, *initial],
        [tf.TensorShape([None] * running.shape.rank), *shapes],
    )[1:]


def _keep_finished(
    ctx: Context, running: tf.Tensor, new: tf.Tensor, old: tf.Tensor, aval: Aval
) -> tf.Tensor:
    batch = range(running.shape.rank)
    mask = jax.core.ShapedArray(aval.shape[: len(batch)], bool)
    return ctx.lower(
        lambda mask, new, old: lax.select(lax.broadcast_in_dim(mask, aval.shape, batch), new, old),
        *(running, new, old),
        avals=[mask, aval, aval],
    )


def _copy_moved(ctx: Context, true: tf.Tensor, new: Tensors, old: Sequence[tf.Tensor]) -> Tensors:
    """LiteRT overwrites a loop's state in order, so it loses a value that only changes place.

    A select is a copy that the converter keeps, as long as it can't tell that `true` always is.
    """

    def copy(x: tf.Tensor, aval: Aval) -> tf.Tensor:
        select = lambda true, x: lax.select(true, x, jax.numpy.zeros_like(x))
        return ctx.lower(select, true, x, avals=[jax.core.ShapedArray((), bool), aval])

    return [
        copy(x, aval) if x is not own and any(x is other for other in old) else x
        for x, own, aval in zip(new, old, ctx.out_avals)
    ]


@rule("scan")
def _scan(ctx: Context, *operands: tf.Tensor, carried: int, length: Dim, reverse: bool) -> Tensors:
    (body,) = ctx.bodies
    initial, sequences = operands[:carried], operands[carried:]
    steps = ctx.size(length)
    if isinstance(steps, int) and steps == 0:
        return [*initial, *(_zeros(ctx, aval) for aval in ctx.out_avals[carried:])]
    make_stack = _list_stack if ctx.target.shares_buffers else _array_stack
    stacks = [make_stack(ctx, aval) for aval in ctx.out_avals[carried:]]

    def advance(index: tf.Tensor, *state: tf.Tensor) -> Tensors:
        results = body(*state[:carried], *(_row(ctx, sequence, index) for sequence in sequences))
        if ctx.target.overwrites_loop_state:
            results[:carried] = _copy_moved(ctx, index >= 0, results[:carried], state[:carried])
        written = [
            stack.write(held, index, row)
            for stack, held, row in zip(stacks, state[carried:], results[carried:])
        ]
        return [index + (-1 if reverse else 1), *results[:carried], *written]

    _, *final = _loop(
        lambda index, *_: index >= 0 if reverse else index < steps,
        advance,
        [tf.convert_to_tensor(steps - 1 if reverse else 0), *initial, *(s.empty for s in stacks)],
        [
            tf.TensorShape([]),
            *(tensor_spec(aval).shape for aval in ctx.out_avals[:carried]),
            *(stack.invariant for stack in stacks),
        ],
    )
    return [*final[:carried], *(s.finish(held) for s, held in zip(stacks, final[carried:]))]


def _loop(
    test: Callable[..., tf.Tensor],
    step: Callable[..., Tensors],
    initial: Tensors,
    shapes: Sequence[tf.TensorShape],
) -> Tensors:
    return tf.nest.flatten(tf.while_loop(test, step, initial, list(shapes), parallel_iterations=1))


def _row(ctx: Context, sequence: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    # A slice along the first axis shares its operand's memory; a gather copies.
    return sequence[index] if ctx.target.shares_buffers else tf.gather(sequence, index)


def _zeros(ctx: Context, aval: Aval) -> tf.Tensor:
    return tf.zeros(ctx.shape(physical_shape(aval)), tensor_spec(aval).dtype)


class _Stack(NamedTuple):
    """Where a scan collects one of its results, a row at each step."""

    empty: tf.Tensor
    invariant: tf.TensorShape
    write: Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]  # takes it, an index and a row
    finish: Callable[[tf.Tensor], tf.Tensor]


def _list_stack(ctx: Context, aval: Aval) -> _Stack:
    """A tensor list, which has a constant cost per step."""
    length, *row = physical_shape(aval)
    element = {
        "element_shape": tf.convert_to_tensor(ctx.shape(row), tf.int32),
        "element_dtype": tensor_spec(aval).dtype,
    }
    # TFLite's converter finds a fixed length by itself, and fails unless the op's type has it too.
    count = length if isinstance(length, int) else -1
    return _Stack(
        tf.raw_ops.TensorListReserve(num_elements=ctx.size(length), **element),
        tf.TensorShape([]),
        lambda held, at, row: tf.raw_ops.TensorListSetItem(input_handle=held, index=at, item=row),
        lambda held: tf.raw_ops.TensorListStack(input_handle=held, num_elements=count, **element),
    )


def _array_stack(ctx: Context, aval: Aval) -> _Stack:
    """One array, for runtimes without tensor lists."""
    update = functools.partial(
        lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False
    )
    avals = [
        aval,
        jax.core.ShapedArray(aval.shape[1:], aval.dtype),
        jax.core.ShapedArray((), "int32"),
    ]
    return _Stack(
        _zeros(ctx, aval),
        tensor_spec(aval).shape,
        lambda held, at, row: ctx.lower(update, held, row, at, avals=avals),
        lambda held: held,
    )
