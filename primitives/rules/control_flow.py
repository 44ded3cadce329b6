"""Branches and loops. Their bodies arrive in `ctx.bodies`, with constant operands bound."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import tensorflow as tf
from jax import lax

from jax2tf._base.dtypes import physical_shape, tensor_spec
from jax2tf._base.types import Tensors

from ..emit import Context, rule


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
    ctx: Context, running: tf.Tensor, new: tf.Tensor, old: tf.Tensor, aval: Any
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

    def copy(x: tf.Tensor, aval: Any) -> tf.Tensor:
        select = lambda true, x: lax.select(true, x, jax.numpy.zeros_like(x))
        return ctx.lower(select, true, x, avals=[jax.core.ShapedArray((), bool), aval])

    return [
        copy(x, aval) if x is not own and any(x is other for other in old) else x
        for x, own, aval in zip(new, old, ctx.out_avals)
    ]


@rule("scan")
def _scan(ctx: Context, *operands: tf.Tensor, carried: int, length: Any, reverse: bool) -> Tensors:
    (body,) = ctx.bodies
    initial, sequences = operands[:carried], operands[carried:]
    stack_type = _ListStack if ctx.target.shares_buffers else _ArrayStack
    stacks = [stack_type(ctx, aval) for aval in ctx.out_avals[carried:]]
    steps = ctx.size(length)
    if isinstance(steps, int) and steps == 0:
        return [*initial, *(_zeros(ctx, aval) for aval in ctx.out_avals[carried:])]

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
        [tf.convert_to_tensor(steps - 1 if reverse else 0), *initial, *(s.empty() for s in stacks)],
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


def _zeros(ctx: Context, aval: Any) -> tf.Tensor:
    return tf.zeros(ctx.shape(physical_shape(aval)), tensor_spec(aval).dtype)


class _ListStack:
    """Collects a scan's results in a tensor list, at a constant cost per step."""

    def __init__(self, ctx: Context, aval: Any) -> None:
        self.length, *row = physical_shape(aval)
        self.ctx, self.row_shape, self.dtype = ctx, ctx.shape(row), tensor_spec(aval).dtype
        self.invariant = tf.TensorShape([])

    def empty(self) -> tf.Tensor:
        return tf.raw_ops.TensorListReserve(
            element_shape=tf.convert_to_tensor(self.row_shape, tf.int32),
            num_elements=self.ctx.size(self.length),
            element_dtype=self.dtype,
        )

    def write(self, held: tf.Tensor, index: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.TensorListSetItem(input_handle=held, index=index, item=row)

    def finish(self, held: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.TensorListStack(
            input_handle=held,
            element_shape=tf.convert_to_tensor(self.row_shape, tf.int32),
            element_dtype=self.dtype,
        )


class _ArrayStack:
    """Collects a scan's results in one array, for runtimes without tensor lists."""

    def __init__(self, ctx: Context, aval: Any) -> None:
        self.ctx, self.aval, self.invariant = ctx, aval, tensor_spec(aval).shape

    def empty(self) -> tf.Tensor:
        return _zeros(self.ctx, self.aval)

    def write(self, held: tf.Tensor, index: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
        row_aval = jax.core.ShapedArray(self.aval.shape[1:], self.aval.dtype)
        return self.ctx.lower(
            lambda held, index, row: lax.dynamic_update_index_in_dim(
                held, row, index, 0, allow_negative_indices=False
            ),
            *(held, index, row),
            avals=[self.aval, jax.core.ShapedArray((), "int32"), row_aval],
        )

    def finish(self, held: tf.Tensor) -> tf.Tensor:
        return held
