"""What it means for a converted program to agree with JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax2tf._base.dtypes import is_key

# Relative tolerances by the width of the real type: a few roundings in each.
TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 1e-5, "float64": 1e-11}

# Results that are long sums. Their error follows the largest element, not each one's own size.
SUMS = (
    *("cholesky", "conv_general_dilated", "cumsum", "cumreduce", "custom_linear_solve"),
    *("dot_general", "fft", "lu", "qr", "reduce_sum", "reduce_window", "scatter_add"),
    *("select_and_scatter_add", "svd", "eig", "triangular_solve", "tridiagonal_solve"),
)


def _wide(x):
    x = np.asarray(x)
    return x.astype(complex if np.iscomplexobj(x) else float)


def to_numpy(x):
    return np.asarray(jax.random.key_data(x) if is_key(x.dtype) else x)


def assert_close(got, want, dtype=None, normwise=False, label=""):
    """Exact for integers, and within the tolerance of `dtype` for the rest."""
    dtype = want.dtype if dtype is None else dtype
    if not jnp.issubdtype(dtype, jnp.inexact):
        np.testing.assert_array_equal(got, want, label)
        return
    info = jnp.finfo(dtype)
    tolerance = TOLERANCES.get(info.dtype.name, float(info.eps))
    got, want = _wide(got), _wide(want)
    scale = np.abs(want[np.isfinite(want)]).max(initial=1) if normwise else 0.1
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale, err_msg=label)


def assert_same(got, want, *, exact=False, normwise=False, signed_zeros=True, label=""):
    """Equal types, integers, NaNs, infinities and signs of zero; other floats within rounding.

    With `normwise`, rounding is that of the largest element, and zeros have no sign.
    """
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), label
    assert_close(got, want, normwise=normwise, label=label)
    if exact:
        np.testing.assert_array_equal(_wide(got), _wide(want), label)
    if signed_zeros and not normwise and jnp.issubdtype(want.dtype, jnp.floating):
        zeros = (got == 0) & (want == 0)
        np.testing.assert_array_equal(*(np.signbit(_wide(x)) & zeros for x in (got, want)), label)


def _adjoint(matrices):
    return np.conj(np.swapaxes(matrices, -1, -2))


def _assert_orthonormal(columns, dtype):
    gram = _adjoint(columns) @ columns
    assert_close(gram, np.broadcast_to(np.eye(gram.shape[-1]), gram.shape), dtype, normwise=True)


def _cholesky(case, args, got, want):
    """The primitive leaves the upper triangle unspecified; `lax.linalg.cholesky` zeroes it."""
    ours, theirs = (np.tril(_wide(side[0])) for side in (got, want))
    assert not np.any(np.diagonal(ours, axis1=-2, axis2=-1).real < 0)
    assert_close(ours @ _adjoint(ours), theirs @ _adjoint(theirs), got[0].dtype, normwise=True)


def _qr(case, args, got, want):
    q, r = map(_wide, got[:2])
    _assert_orthonormal(q, got[0].dtype)
    np.testing.assert_array_equal(r, np.triu(r))
    assert_close(q @ r, _wide(want[0]) @ _wide(want[1]), got[0].dtype, normwise=True)


def _svd(case, args, got, want):
    (values,) = (i for i, x in enumerate(want) if x.ndim < np.ndim(args[0]))
    assert_close(got[values], want[values], normwise=True)
    if len(got) == 1:
        return

    def product(parts):
        u, vh = (_wide(x) for i, x in enumerate(parts) if i != values)
        rank = parts[values].shape[-1]
        return u, vh, u[..., :rank] * _wide(parts[values])[..., None, :] @ vh[..., :rank, :]

    u, vh, matrix = product(got)
    _assert_orthonormal(u, got[values].dtype)
    _assert_orthonormal(_adjoint(vh), got[values].dtype)
    assert_close(matrix, product(want)[2], got[values].dtype, normwise=True)


def _eigh(case, args, got, want):
    def product(vectors, values):
        return _wide(vectors) * _wide(values)[..., None, :] @ _adjoint(_wide(vectors))

    assert_close(got[1], want[1], normwise=True)
    _assert_orthonormal(_wide(got[0]), got[0].dtype)
    assert_close(product(*got), product(*want), got[0].dtype, normwise=True)


def _eig(case, args, got, want):
    matrix, values, dtype = _wide(args[0]), _wide(got[0]), got[0].dtype
    if values.size:  # the same eigenvalues, in any order
        distances = np.abs(values[..., :, None] - _wide(want[0])[..., None, :])
        for axis in (-1, -2):
            assert_close(values + distances.min(axis), values, dtype, normwise=True)
    sides = [(_adjoint(matrix), values.conj())] * case.params["compute_left_eigenvectors"]
    sides += [(matrix, values)] * case.params["compute_right_eigenvectors"]
    for (operator, scales), vectors in zip(sides, map(_wide, got[1:]), strict=True):
        assert_close(operator @ vectors, vectors * scales[..., None, :], dtype, normwise=True)
        assert_close(np.linalg.norm(vectors, axis=-2), np.ones(values.shape), dtype)


def _approx_top_k(case, args, got, want):
    """Equal values may come from any of their positions."""
    assert_close(got[0], want[0])
    assert_close(np.take_along_axis(np.asarray(args[0]), got[1], axis=-1), want[0])


def _sort(case, args, got, want):
    """An unstable sort may leave rows with equal keys in any order."""
    if not case.params["is_stable"] and len(got) > 1:
        keys, axis = case.params["num_keys"], case.params["dimension"]
        got, want = (
            [*side[:keys], *lax.sort(side, axis, num_keys=len(side))[keys:]] for side in (got, want)
        )
    for actual, expected in zip(got, want):
        assert_close(actual, expected)


# Results that are not unique are held to the property that defines them.
BY_PROPERTY = {
    "cholesky": _cholesky,
    "qr": _qr,
    "svd": _svd,
    "eigh": _eigh,
    "eig": _eig,
    "approx_top_k": _approx_top_k,
    "sort": _sort,
}


def assert_agrees(case, args, got, want):
    types = [[(x.shape, x.dtype) for x in side] for side in (got, want)]
    assert types[0] == types[1], f"returned {types[0]}, where JAX returns {types[1]}"
    if case.group_name in BY_PROPERTY:
        BY_PROPERTY[case.group_name](case, args, got, want)
        return
    for actual, expected in zip(got, want):
        assert_close(actual, expected, normwise=case.group_name.startswith(SUMS))
