"""Elementwise rules against `jax.jit`, on the values where TensorFlow's own ops differ."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.arrays import all_pairs, edge_values, whole
from tests.support.plain import assert_like_jax, op_types, run_compiled, run_lite, run_plain
from tests.support.sampling import slow

ROUNDING = "abs neg sign floor ceil round square is_finite one_minus_square"
POWERS = "exp exp2 exp2m1 expm1 log log2 log2p1 log1p sqrt rsqrt cbrt logistic"
ANGLES = "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
HALF_TURNS = "sinpi cospi tanpi asinpi acospi atanpi"
ERRORS = "erf erfc erf_inv"
ARITHMETIC = "add sub mul div rem max min"
ORDER = "eq ne lt le gt ge"
BITS = "bitwise_and bitwise_or bitwise_xor"
SHIFTS = "shift_left shift_right_logical shift_right_arithmetic"
FLOATS = edge_values(np.float32)


def each(*names):
    """One function that applies every named one."""
    functions = {name: getattr(lax, name) for name in " ".join(names).split()}
    return lambda *args: {name: function(*args) for name, function in functions.items()}


@pytest.mark.parametrize("dtype", [np.float32, slow(np.float16), jnp.bfloat16])
def test_floats(dtype):
    values = edge_values(dtype)
    assert_like_jax(each(ROUNDING, POWERS, ANGLES, HALF_TURNS, ERRORS), values)
    assert_like_jax(each(ARITHMETIC, ORDER, "pow atan2 atan2pi"), *all_pairs(values))
    assert_like_jax(lax.nextafter, *all_pairs(values), exact=True)


def test_rounding_ties_and_large_values():
    x = np.float32([0.49999997, 0.5, 1.5, 2.5, -0.5, -2.5, -0.3, 8388609, 1e20])
    assert_like_jax(lambda x: (lax.round(x), jnp.round(x), jnp.trunc(x)), x, exact=True)


def test_log2_of_a_power_of_two_is_exact():
    assert_like_jax(lax.log2, np.float32(2) ** np.arange(-40, 40, dtype="f"), exact=True)


@pytest.mark.parametrize(
    "dtype", ["int8", "int32", slow("int64"), slow("uint16"), "uint32", "uint64"]
)
def test_integers(dtype):
    with jax.enable_x64(dtype.endswith("64")):
        values = edge_values(dtype)
        assert_like_jax(each("neg sign square bitwise_not clz population_count"), values)
        assert_like_jax(each(ARITHMETIC, ORDER, BITS, SHIFTS, "mulhi"), *all_pairs(values))
        assert_like_jax(lambda x: (x // 3, x % 3, x << 3, x >> 3, x**5, x**0, abs(x)), values)


def test_booleans():
    pairs = all_pairs(edge_values(np.bool_))
    assert_like_jax(each(ORDER, BITS, "max min"), *pairs)


def test_complex_numbers():
    values = edge_values(np.complex64)
    unary = "abs neg sign real imag conj exp exp2 expm1 log log2 log1p sqrt rsqrt logistic"
    assert_like_jax(each(unary, "sin cos tan sinh cosh tanh asin acos atan asinh atanh"), values)
    assert_like_jax(each("add sub mul div pow max min eq ne"), *all_pairs(values))
    assert_like_jax(lambda z: (z * 0, (z * 0) ** z.real.clip(0), z**-2), values)


def test_complex_branch_cuts_and_extreme_sizes():
    z = np.complex64([0, -1, complex(-1, -0.0), 1e30 + 1e30j, 1e-30 + 1e-30j, np.inf, -2])
    assert_like_jax(each("sqrt rsqrt log log1p acosh"), z)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int4, jnp.uint4])
def test_types_that_tensorflow_only_stores(dtype):
    def fn(x, y):
        chosen = lax.select(x < y, x, y)
        return x + y, x * y, jnp.pad(chosen, 1)[::-1], x.astype("f"), (x > y).astype(dtype)

    assert_like_jax(fn, *all_pairs(np.int8([0, 1, 2, 3, 7, -3]).astype(dtype)), exact=True)


@pytest.mark.slow
def test_gamma_and_beta_functions():
    inside = np.float32([0.5, 1.5, 2, 7.7])
    assert_like_jax(each("lgamma digamma bessel_i0e bessel_i1e"), np.float32([*inside, -0.3, -7.7]))
    assert_like_jax(each("igamma_grad_a random_gamma_grad"), *all_pairs(inside))
    assert_like_jax(lambda x: (lax.zeta(x + 1, x), lax.polygamma(np.float32(2), x)), inside)
    a, x = all_pairs(np.float32([0, 1, 2, 7.7, -1, np.nan]))
    assert_like_jax(each("igamma igammac"), a, x)
    assert_like_jax(lambda a, x: [lax.betainc(a, a[::-1], v) for v in (x / 2, x * 0)], a, x)


@pytest.mark.parametrize("run", [run_plain, slow(run_compiled)])
def test_special_functions_at_poles_and_infinities(run):
    pairs = all_pairs(np.float32([np.inf, -np.inf, np.nan, 0, 1, 2, 0.5, -1, -2]))
    fn = each("polygamma igamma igammac igamma_grad_a zeta")
    assert_like_jax(fn, *pairs, run=run, signed_zeros=False)


@pytest.mark.parametrize("constant", [0.0, -0.0, 0.5, np.inf, np.nan])
def test_grappler_keeps_the_meaning_of_constant_operands(constant):
    fn, c = each("mul div max min pow"), np.float32(constant)
    assert_like_jax(lambda x: (fn(x, c), fn(c, x), c - x), FLOATS)


def test_grappler_does_not_regroup_floats():
    def fn(x, y):
        return {
            "epsilon": 1 / ((x - y) + 1e-10),
            "sum": (x * 1e30 - y * 1e30) + x,
            "product": (x * 1e-30 * y) * 1e30,
            "factor": x * y + x * (1 - y),
            "not": ~(x < y),
            "leaky": jnp.maximum(x, 0.1 * x),
            "monotonic": (jnp.sqrt(x + 9 * y).max(), jnp.log(y).argmin()),
        }

    assert_like_jax(fn, np.float32([1, 2, np.inf, np.nan, 3]), np.float32([1, 2, 0, 1, -1]))


def test_casts_saturate():
    x = np.float32([*FLOATS, 127.5, 255.9, 2**31, -(2**31), 2**32, 1e20, -1e20])
    dtypes = [
        "bool",
        "int8",
        "uint8",
        "int16",
        "int32",
        "uint32",
        "float16",
        "bfloat16",
        "complex64",
    ]
    assert_like_jax(lambda x: {d: x.astype(d) for d in dtypes}, x, exact=True)
    assert_like_jax(lambda x: {d: x.astype(d) for d in dtypes}, edge_values(np.int32), exact=True)
    with jax.enable_x64():
        assert_like_jax(
            lambda x: [x.astype(d) for d in ("int32", "int64", "uint64")], x.astype("d")
        )


def test_bits_of_floats():
    def fn(x):
        as_bytes = lax.bitcast_convert_type(x, np.uint8)
        narrowed = [lax.reduce_precision(x, *bits) for bits in [(5, 10), (8, 7), (2, 1), (8, 23)]]
        return as_bytes, lax.bitcast_convert_type(as_bytes, np.int32), narrowed, jnp.signbit(x)

    assert_like_jax(fn, np.float32([*FLOATS, 65520, 1e-7, 1.00390625]), exact=True)


def test_total_order():
    def fn(x, y):
        return lax.lt_to_p.bind(x, y), lax.le_to_p.bind(x, y), lax.eq_to_p.bind(x, y)

    assert_like_jax(fn, *all_pairs(FLOATS))


def test_select_and_clamp():
    def fn(index, x):
        return lax.select_n(index, x, -x, 2 * x), lax.clamp(-x[::-1], x, np.float32(1))

    assert_like_jax(fn, np.arange(len(FLOATS), dtype=np.int32) % 3, FLOATS)


def test_fused_multiply_add_rounds_once():
    x = np.float32([1 + 2**-12, 0.1, 3])
    assert_like_jax(lambda x, z: lax.fma(x, x, z), x, -x * x, exact=True)
    assert_like_jax(lambda x: lax.polynomial(x, [1.0, -2.0, 0.5]), x)


def test_float64():
    with jax.enable_x64():
        x = np.array([*edge_values(np.float64), 1e-9, 1e-3, 0.999])
        assert_like_jax(each(ROUNDING, POWERS, ANGLES, ERRORS), x)


def test_broadcasts_beyond_the_rank_of_tensorflows_kernels():
    x, y = whole(2, 1, 2, 1, 2, 1, 2), whole(1, 3, 1, 3, 1, 2, 1, seed=1)
    assert_like_jax(lambda x, y: jnp.where(x > y, x + y, 1), x, y)


@pytest.mark.parametrize(
    ("fn", "ops"),
    [
        (lambda x: x * 3 + x, ["Mul", "AddV2"]),
        (lambda x: x.astype(np.float32) > 2, ["Cast", "Greater"]),
        (lambda x: lax.div(x, 4), ["Div"]),
        (lambda x: x >> 2, ["RightShift"]),
        (lambda x: jnp.maximum(x, 0), ["Maximum"]),
    ],
)
def test_safe_cases_have_no_guards(fn, ops):
    assert op_types(fn, np.int32([1, 2])) == ops


def test_floats_in_lite():
    unary, binary = each(ROUNDING, POWERS, ANGLES, HALF_TURNS, ERRORS), each(ARITHMETIC, "atan2")
    x = np.float32([1e-5, 0.03, 0.3, -0.6, 0.9, 1.25, -2.75, 7.7])
    fn = lambda x: (unary(x), binary(x, x[::-1]), (x * 1e9).astype(np.int32))
    assert_like_jax(fn, x, run=run_lite, shapes=["b"], signed_zeros=False)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "uint8"])
def test_integers_in_lite(dtype):
    binary = each("add sub mul rem max min", ORDER, BITS, SHIFTS)
    fn = lambda x, y: (binary(x, y), ~x, -x, x << 9, x.astype(np.float32))
    assert_like_jax(fn, *all_pairs(edge_values(dtype)), run=run_lite, shapes=["b", "b"])
