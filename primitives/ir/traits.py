"""What is true of each op, whichever runtime computes it."""

from collections.abc import Sequence

import jax
import numpy as np

from .axes import Dim, is_static
from .graph import Node, Value

REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")
UPDATES = ("dynamic_update_slice", "scatter")
VIEWS = ("reshape", "transpose", "convert_element_type")  # the same elements, in another form

# These may answer differently each time, though JAX gives them no effect.
_IMPURE = ("rng_uniform", "call_tf", "pure_callback")

ELEMENTWISE = frozenset(
    """
    abs add add_any cbrt ceil div floor fma fmuladd integer_pow mul neg one_minus_square polynomial
    pow rem round rsqrt sign sqrt square sub
    and clz mulhi not or population_count shift_left shift_right_arithmetic shift_right_logical xor
    threefry2x32 complex conj convert_element_type imag real reduce_precision
    clamp eq eq_to ge gt is_finite le le_to lt lt_to max min ne nextafter select_n
    exp exp2 exp2m1 expm1 log log1p log2 log2p1 logistic
    acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi
    cos cosh cospi sin sinh sinpi tan tanh tanpi
    bessel_i0e bessel_i1e digamma erf erf_inv erfc igamma igamma_grad_a igammac lgamma polygamma
    random_gamma_grad regularized_incomplete_beta zeta
    fused.clip fused.elu fused.gelu fused.hard_swish fused.leaky_relu fused.tanh_gelu
    """.split()  # noqa: SIM905
)

# What `rule` was told. A user's primitive may be elementwise, and a user's rule for one of the
# above may need its operands at full size.
DECLARED_ELEMENTWISE: dict[str | None, bool] = {}


def is_elementwise(op: str | None) -> bool:
    """Whether the op works on each position alone. Its operands need only broadcast together."""
    return DECLARED_ELEMENTWISE.get(op, op in ELEMENTWISE)


def is_basic_fft(fft_type: jax.lax.FftType, fft_lengths: Sequence[Dim]) -> bool:
    """Whether it is real and forward, on one or two axes whose lengths are powers of two."""
    return (
        fft_type == jax.lax.FftType.RFFT
        and len(fft_lengths) in (1, 2)
        and is_static(*fft_lengths)
        and all(n > 1 and int(n).bit_count() == 1 for n in fft_lengths)
    )


def is_plain(node: Node) -> bool:
    """Whether the node is a function of ordinary arrays and nothing more."""
    if node.has_effects or node.bodies or node.op in _IMPURE:
        return False
    return all(map(_is_ordinary, (*node.inputs, *node.outputs)))


def _is_ordinary(value: Value) -> bool:
    """Tokens, PRNG keys and the tangents of integers are not."""
    dtype = getattr(value.aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype != jax.dtypes.float0
