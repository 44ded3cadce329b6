"""Matrix products."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax import lax

from ..emit import Context, computing_dtype, defined_by_jax, jax_rule, tf_kernel
from ..emit.sums import MAX_IN_TURN
from ..ir import Dim, DType, free_axes, is_static
from ..ir.cost import SMALL, size_per_example

_MAX_BATCH_AXES = 3  # TFLite's limit
# A sum of more terms is cut into pieces, for the kernels that would add them all in turn.
_LONGEST_SUM, _PIECE = 2**15, 2**10
_FEW_ROWS, _TABLE_ENTRIES, _TABLE_WIDTH = 256, 2048, 256
_FEW_RESULTS = 256  # oneDNN cuts the sums of a larger product itself


def product_dtype(ctx: Context) -> np.dtype:
    """The type in which a product or a convolution of the first two operands is computed."""
    dtypes = [aval.dtype for aval in (*ctx.in_avals[:2], ctx.out_aval)]
    if ctx.target.has_all_dtypes and all(dtype == jnp.bfloat16 for dtype in dtypes):
        return dtypes[0]
    return computing_dtype(*dtypes)


@jax_rule("dot_general")
def _dot_general(
    ctx: Context,
    lhs: jax.Array,
    rhs: jax.Array,
    *,
    dimension_numbers: lax.DotDimensionNumbers,
    preferred_element_type: DType,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = dimension_numbers
    if 0 in lhs.shape:
        return jnp.zeros(ctx.out_aval.shape, ctx.out_aval.dtype)
    dtype = total_dtype = product_dtype(ctx)
    if isinstance(precision, lax.DotAlgorithmPreset) and precision.accumulation_type:
        lhs = _rounded(lhs, precision.supported_lhs_types)
        rhs = _rounded(rhs, precision.supported_rhs_types)
        total_dtype = jax.dtypes.canonicalize_dtype(precision.accumulation_type)
        dtype = computing_dtype(total_dtype)
    order = np.argsort(lhs_sum)
    a, a_sums_last = _as_matrices(lhs.astype(dtype), lhs_batch, [lhs_sum[i] for i in order])
    b, b_sums_last = _as_matrices(rhs.astype(dtype), rhs_batch, [rhs_sum[i] for i in order])
    product = _multiply(ctx, a, b, transpose_a=not a_sums_last, transpose_b=b_sums_last)
    return product.reshape(ctx.out_aval.shape).astype(total_dtype).astype(ctx.out_aval.dtype)


def _rounded(x: jax.Array, dtypes: Sequence[DType] | None) -> jax.Array:
    return x.astype(jax.dtypes.canonicalize_dtype(dtypes[0])) if dtypes else x


def _as_matrices(
    x: jax.Array, batch: Sequence[int], summed: Sequence[int]
) -> tuple[jax.Array, bool]:
    """A stack of matrices, and whether the summed axis is their last: whichever moves less data."""
    free = free_axes(x.ndim, batch, summed)
    sums_last = not free or (bool(summed) and max(summed) > max(free))
    rows, columns = (free, summed) if sums_last else (summed, free)
    stack = [[axis] for axis in batch] if len(batch) <= _MAX_BATCH_AXES else [list(batch)]
    shape = [math.prod(x.shape[axis] for axis in group) for group in (*stack, rows, columns)]
    return x.transpose([*batch, *rows, *columns]).reshape(shape), sums_last


def _multiply(
    ctx: Context, a: jax.Array, b: jax.Array, transpose_a: bool, transpose_b: bool
) -> jax.Array:
    rows, columns = a.shape[-1 if transpose_a else -2], b.shape[-2 if transpose_b else -1]
    terms = a.shape[-2 if transpose_a else -1]
    is_short = is_static(terms) and terms <= MAX_IN_TURN
    vectors = rows == columns == 1 and a.dtype != jnp.bfloat16 and (a.ndim > 2 or not is_short)
    # On vectors, BatchMatMul is slow and MatMul adds in turn. TFLite has neither for integers.
    if vectors or (jnp.issubdtype(a.dtype, jnp.integer) and not ctx.target.has_all_dtypes):
        a, b = _transposed_if(transpose_a, a), _transposed_if(not transpose_b, b)
        return lax.reduce_sum(jnp.expand_dims(a, -2) * jnp.expand_dims(b, -3), [a.ndim])
    is_thin = is_static(rows, columns) and rows * columns <= _FEW_RESULTS
    adds_in_turn = a.dtype == np.float32 and (ctx.target.sums_in_turn or is_thin)
    if adds_in_turn and is_static(terms) and terms > _LONGEST_SUM:
        stack = a.shape[:-2]
        a, b = _pieces(a, sums_last=not transpose_a), _pieces(b, sums_last=transpose_b)
        partial = _multiply(ctx, a, b, transpose_a, transpose_b)
        return lax.reduce_sum(partial, [1]).reshape(*stack, rows, columns)
    if jnp.iscomplexobj(a):  # the batched op's flags would conjugate as well
        a, b = _transposed_if(transpose_a, a), _transposed_if(transpose_b, b)
        transpose_a = transpose_b = False

    if transpose_b and not transpose_a and _is_large_table(ctx, b, rows):
        return _multiply(ctx, b, a, transpose_a=False, transpose_b=True).T

    products = size_per_example((*a.shape, columns))
    little_work = a.dtype == np.float32 and (1 in (rows, columns) or products <= 32 * SMALL)

    def matmul(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        if a.shape.rank == 2 and not ctx.target.matmul_drops_relu:
            return tf.raw_ops.MatMul(a=a, b=b, transpose_a=transpose_a, transpose_b=transpose_b)
        # oneDNN takes over the other version only, and TensorFlow.js reads only that one.
        if a.shape.rank == 2 or (little_work and ctx.target.has_executor_ops):
            return tf.raw_ops.BatchMatMulV3(
                x=a, y=b, Tout=a.dtype, adj_x=transpose_a, adj_y=transpose_b
            )
        return tf.raw_ops.BatchMatMulV2(x=a, y=b, adj_x=transpose_a, adj_y=transpose_b)

    return tf_kernel(matmul, a, b, shape=(*a.shape[:-2], rows, columns))


def _is_large_table(ctx: Context, b: jax.Array, rows: Dim) -> bool:
    """Without oneDNN, a few rows times a tied embedding is up to 8 times faster the other way."""
    if not (ctx.target.has_executor_ops and b.ndim == 2 and b.dtype == np.float32):
        return False
    if not is_static(*b.shape):
        return False
    is_few = not is_static(rows) or 1 < rows <= _FEW_ROWS
    return is_few and b.shape[0] >= _TABLE_ENTRIES and b.shape[1] >= _TABLE_WIDTH


def _transposed_if(wanted: bool, x: jax.Array) -> jax.Array:
    return x.mT if wanted else x


def _pieces(x: jax.Array, sums_last: bool) -> jax.Array:
    """One stack of matrices, with a second axis that counts pieces of the summed one."""
    x = lax.collapse(x, 0, x.ndim - 2)
    axis = 2 if sums_last else 1
    padding = [(0, 0)] * 3
    padding[axis] = (0, -x.shape[axis] % _PIECE)
    x = jnp.pad(x, padding)
    x = x.reshape(*x.shape[:axis], x.shape[axis] // _PIECE, _PIECE, *x.shape[axis + 1 :])
    return jnp.moveaxis(x, axis, 1)


defined_by_jax("scaled_dot")


@jax_rule("ragged_dot_general")
def _ragged_dot_general(
    ctx: Context,
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: jax.Array,
    *,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    preferred_element_type: DType,
) -> jax.Array:
    """Multiplies one masked copy of `lhs` for each group, as JAX does on a CPU."""
    numbers = ragged_dot_dimension_numbers
    (summed, _), (batch, _) = numbers.dot_dimension_numbers
    (ragged,) = numbers.lhs_ragged_dimensions
    dtype = computing_dtype(lhs.dtype, rhs.dtype, ctx.out_aval.dtype)
    dot = functools.partial(
        lax.dot_general,
        dimension_numbers=numbers.dot_dimension_numbers,
        preferred_element_type=dtype,
    )
    if ragged in batch:
        return dot(lhs, rhs).astype(ctx.out_aval.dtype)

    # The sizes may differ along the batch axes, and along the axes of its kind before `ragged`.
    free = free_axes(lhs.ndim, batch, summed)
    peers = list(summed if ragged in summed else free)
    leading = [*batch, *peers[: peers.index(ragged)]] if group_sizes.ndim > 1 else []
    position = lax.broadcasted_iota(group_sizes.dtype, lhs.shape, ragged)

    def masked(end: jax.Array, size: jax.Array) -> jax.Array:
        start, end = (
            lax.broadcast_in_dim(bound.transpose(np.argsort(leading)), lhs.shape, sorted(leading))
            for bound in (end - size, end)
        )
        return lax.select((start <= position) & (position < end), lhs, jnp.zeros_like(lhs))

    copies = jax.vmap(masked, in_axes=-1)(jnp.cumsum(group_sizes, axis=-1), group_sizes)
    if ragged in summed:
        result = jax.vmap(dot, in_axes=(0, None))(copies, rhs)
    else:
        (group,) = numbers.rhs_group_dimensions
        (_, rhs_summed), (_, rhs_batch) = numbers.dot_dimension_numbers
        summed, batch = ([axis + 1 for axis in axes] for axes in (summed, batch))
        dimensions = (([0, *summed], [group, *rhs_summed]), (batch, rhs_batch))
        result = dot(copies, rhs, dimension_numbers=dimensions)
    return result.astype(ctx.out_aval.dtype)
