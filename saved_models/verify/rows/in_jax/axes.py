"""Where each JAX primitive puts an axis along which it treats all slices alike and apart.

A rule takes a node, the position of an operand and one of its axes. It returns that axis's place
in the results, or None if slices along it meet. The caller checks that the axis keeps its size,
which is all that `slice`, `tile` and the windows of `gather` need.
"""

from collections.abc import Callable, Iterable

from jax2tf.primitives.ir.graph import Node

from ..facts import Rules

type Rule = Callable[[Node, int, int], int | None]

RULES = Rules[Rule]()

_KEEP_AXES = """
abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
bessel_i1e bitcast_convert_type cbrt ceil clamp clz complex conj convert_element_type copy cos cosh
cospi digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd from_edtype ge
gt igamma igamma_grad_a igammac imag integer_pow is_finite layout_constraint le le_to lgamma log
log1p log2 log2p1 logistic lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square or
polygamma polynomial population_count pow random_clone random_seed random_unwrap random_wrap real
reduce_precision regularized_incomplete_beta relayout rem reshard round rsqrt select_n
sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi slice
sqrt square stage stop_gradient sub tan tanh tanpi threefry2x32 tile to_edtype
with_memory_space_constraint xla_metadata_value xor zeta dynamic_slice
"""
# The parameter that names the axes along which the primitive works.
_WORK_ALONG = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "top_k"), "axis"),
    **{"sort": "dimension", "rev": "dimensions", "approx_top_k": "reduction_dimension"},
}
_REMOVE = {
    **{f"reduce_{name}": "axes" for name in ("sum", "prod", "max", "min", "and", "or", "xor")},
    **{"argmax": "axes", "argmin": "axes", "unstack": "axis"},
    **{"reduce": "dimensions", "squeeze": "dimensions"},
}
SCATTERS = ("scatter", *(f"scatter-{name}" for name in ("add", "sub", "mul", "min", "max")))


def others(rank: int, *taken: Iterable[int]) -> list[int]:
    """The axes that are in none of these groups."""
    excluded = {axis for group in taken for axis in group}
    return [axis for axis in range(rank) if axis not in excluded]


def _named_axes(node: Node, parameter: str) -> list[int]:
    value = node.params[parameter]
    axes = value if isinstance(value, Iterable) else [value]
    return [axis % node.inputs[0].ndim for axis in axes]


# `split` and `concatenate` on the batch's own axis are whole batches: see `layouts`.
@RULES.add(_KEEP_AXES, "split", "concatenate")
def _same(node: Node, operand: int, axis: int) -> int | None:
    return axis


@RULES.add(*_WORK_ALONG)
def _along(node: Node, operand: int, axis: int) -> int | None:
    return None if axis in _named_axes(node, _WORK_ALONG[node.op]) else axis


@RULES.add(*_REMOVE)
def _reduce(node: Node, operand: int, axis: int) -> int | None:
    kept = others(node.inputs[0].ndim, _named_axes(node, _REMOVE[node.op]))
    return kept.index(axis) if axis in kept else None


@RULES.add("stack")
def _stack(node: Node, operand: int, axis: int) -> int | None:
    return others(node.output.ndim, [node.params["axis"]])[axis]


@RULES.add("broadcast_in_dim")
def _broadcast(node: Node, operand: int, axis: int) -> int | None:
    return node.params["broadcast_dimensions"][axis]


@RULES.add("transpose")
def _transpose(node: Node, operand: int, axis: int) -> int | None:
    return list(node.params["permutation"]).index(axis)


@RULES.add("pad")
def _pad(node: Node, operand: int, axis: int) -> int | None:
    return axis if tuple(node.params["padding_config"][axis]) == (0, 0, 0) else None


@RULES.add("dynamic_update_slice")
def _update(node: Node, operand: int, axis: int) -> int | None:
    return axis if node.inputs[1].shape[axis] == node.output.shape[axis] else None


@RULES.add("fft")
def _fft(node: Node, operand: int, axis: int) -> int | None:
    return axis if axis < node.output.ndim - len(node.params["fft_lengths"]) else None


@RULES.add("random_bits", "random_split", "random_fold_in")
def _random(node: Node, operand: int, axis: int) -> int | None:
    # The other generators draw a whole batch from its first key.
    return axis if str(node.inputs[0].dtype) == "key<fry>" else None


@RULES.add("reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min")
@RULES.add("select_and_scatter_add", "select_and_gather_add")
def _window(node: Node, operand: int, axis: int) -> int | None:
    names = ("window_dimensions", "window_strides", "base_dilation")
    is_single = all(node.params[name][axis] == 1 for name in names if name in node.params)
    return axis if is_single and tuple(node.params["padding"][axis]) == (0, 0) else None


@RULES.add("dot_general")
def _dot(node: Node, operand: int, axis: int) -> int | None:
    contracted, paired = node.params["dimension_numbers"]
    if axis in contracted[operand]:
        return None
    if axis in paired[operand]:
        return list(paired[operand]).index(axis)
    free = others(node.inputs[operand].ndim, contracted[operand], paired[operand])
    start = len(paired[0]) if operand == 0 else node.output.ndim - len(free)
    return start + free.index(axis)


@RULES.add("conv_general_dilated")
def _convolution(node: Node, operand: int, axis: int) -> int | None:
    images, kernel, result = node.params["dimension_numbers"]
    if node.params["batch_group_count"] != 1:
        return None
    if operand == 0:
        return result[0] if axis == images[0] else None
    return result[1] if axis == kernel[0] and node.params["feature_group_count"] == 1 else None


@RULES.add("cholesky", "eig", "eigh", "lu", "qr", "svd", "schur", "hessenberg", "tridiagonal")
@RULES.add("geqrf", "geqp3", "householder_product", "ormqr")
def _matrices(node: Node, operand: int, axis: int) -> int | None:
    return axis if axis < node.inputs[0].ndim - 2 else None


@RULES.add("lu_pivots_to_permutation", "tridiagonal_solve")
def _vectors(node: Node, operand: int, axis: int) -> int | None:
    return axis if axis < node.inputs[0].ndim - 1 else None


@RULES.add("triangular_solve")
def _triangular_solve(node: Node, operand: int, axis: int) -> int | None:
    right_hand_sides = node.output.ndim - (1 if node.params["left_side"] else 2)
    if operand == 1 and axis == right_hand_sides:
        return axis
    return _matrices(node, operand, axis)


@RULES.add("gather")
def _gather(node: Node, operand: int, axis: int) -> int | None:
    numbers = node.params["dimension_numbers"]
    if operand == 1:
        lookups = others(node.output.ndim, numbers.offset_dims)
        return lookups[axis] if axis < len(lookups) else None
    if axis in numbers.operand_batching_dims:
        pair = numbers.operand_batching_dims.index(axis)
        return _gather(node, 1, numbers.start_indices_batching_dims[pair])
    window = others(
        node.inputs[0].ndim, numbers.collapsed_slice_dims, numbers.operand_batching_dims
    )
    return numbers.offset_dims[window.index(axis)] if axis in window else None


@RULES.add(*SCATTERS)
def _scatter(node: Node, operand: int, axis: int) -> int | None:
    numbers, updates = node.params["dimension_numbers"], node.inputs[2]
    window = others(node.output.ndim, numbers.inserted_window_dims, numbers.operand_batching_dims)
    if operand == 0:
        if axis in window:
            size = updates.shape[numbers.update_window_dims[window.index(axis)]]
            return axis if size == node.output.shape[axis] else None
        return axis if axis in numbers.operand_batching_dims else None
    if operand == 1:
        paired = zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims)
        return dict(paired).get(axis)
    if axis in numbers.update_window_dims:
        return window[numbers.update_window_dims.index(axis)]
    return _scatter(node, 1, others(updates.ndim, numbers.update_window_dims).index(axis))
