import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.lax import linalg

from jax2tf._portable import LINALG
from tests.support.agreement import assert_close
from tests.support.arrays import normal
from tests.support.plain import assert_like_jax, run_lite, run_plain
from tests.support.sampling import slow

DTYPES = pytest.mark.parametrize("dtype", [np.float32, slow(np.complex64)])

# A factorization's error follows the size of the matrix, not of each element.
check = functools.partial(assert_like_jax, normwise=True)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def well_conditioned(*shape, dtype=np.float32):
    return normal(*shape, dtype=dtype) + 4 * np.eye(shape[-1], dtype=dtype)[::-1]


def solvers(a):
    positive = a @ adjoint(a)
    sides = [{"left_side": True, "transpose_a": True, "conjugate_a": True}, {"lower": True}]
    return (
        [jnp.linalg.inv(a), jnp.linalg.slogdet(a), linalg.lu(a), linalg.cholesky(positive)],
        [linalg.triangular_solve(a, positive, unit_diagonal=True, **side) for side in sides],
        [linalg.qr(a), linalg.tridiagonal_solve(a[:, 0].at[:, 0].set(0), a[:, 1], a[:, 2], a)],
    )


@DTYPES
def test_solvers_with_symbolic_sizes(dtype):
    check(solvers, well_conditioned(2, 4, 4, dtype=dtype), shapes=["b, n + 3, n + 3"])


def test_solvers_in_tflite():
    check(solvers, well_conditioned(2, 4, 4), shapes=["b, 4, 4"], run=run_lite)


def test_large_lu_is_blocked():
    a = normal(70, 80)
    packed, pivots, order = run_plain(linalg.lu, a)
    for got, want in zip((pivots, order), linalg.lu(a)[1:]):
        np.testing.assert_array_equal(got, want)
    product = (np.tril(packed[:, :70], -1) + np.eye(70)) @ np.triu(packed)
    assert_close(product, a[order], np.float32, normwise=True)


@DTYPES
def test_reflections_are_stored_as_lapack_does(dtype):
    def reductions(a):
        packed, taus = jnp.linalg.qr(a[..., :3], mode="raw")
        return (
            [packed, taus, linalg.householder_product(packed.mT, taus)],
            [linalg.ormqr(packed.mT, taus, a, left=side, transpose=side) for side in (True, False)],
            [linalg.qr(a[:, :3], pivoting=True), linalg.hessenberg(a)],
            [linalg.tridiagonal(a, lower=lower) for lower in (True, False)],
        )

    check(reductions, normal(2, 4, 4, dtype=dtype), shapes=["b, 4, 4"])


def test_updates():
    def updates(a):
        product = linalg.symmetric_product(a, a + a.T, alpha=2, beta=3, symmetrize_output=True)
        return product, linalg.cholesky_update(linalg.cholesky(a @ a.T).T, a[0])

    check(updates, well_conditioned(4, 4))


@DTYPES
def test_spectral_decompositions_with_symbolic_sizes(dtype):
    def rebuild(a):
        u, s, vh = jnp.linalg.svd(a, full_matrices=False)
        vectors, values = linalg.eigh(a @ adjoint(a), lower=False, symmetrize_input=False)
        return s, values, u * s[:, None] @ vh, vectors * values[:, None] @ adjoint(vectors)

    check(rebuild, normal(2, 3, 5, dtype=dtype), shapes=["b, m, n"])


def test_gradients():
    def loss(a):
        positive = a @ a.T
        parts = [jnp.linalg.solve(a, a.T), jnp.linalg.cholesky(positive), jnp.linalg.qr(a)[1]]
        parts += [jnp.linalg.eigvalsh(positive) / 10, jnp.linalg.svdvals(a), jnp.linalg.det(a / 4)]
        return sum(jnp.square(part).sum() for part in parts)

    check(jax.grad(loss), well_conditioned(4, 4))


@pytest.mark.parametrize("bad", [0, np.nan])
def test_one_bad_matrix_gives_nan_and_spares_the_rest(bad):
    def attempts(a):
        results = [
            jnp.linalg.inv(a),
            jnp.linalg.slogdet(a)[1],
            linalg.cholesky(a @ a.mT),
            linalg.triangular_solve(a, jnp.ones_like(a)),
            linalg.tridiagonal_solve(a[:, 0], a[:, 1], a[:, 2], a),
            jnp.linalg.eigvalsh(a),
            jnp.linalg.svdvals(a),
            jnp.linalg.qr(a)[1],
        ]
        return [jnp.where(jnp.isfinite(x), x, np.nan) for x in results]

    check(attempts, np.stack([well_conditioned(3, 3), np.full((3, 3), bad, np.float32)]))


HARD = {
    "random": normal(6, 6),
    "cycle": np.roll(np.eye(6), 1, axis=0),
    "identity": np.eye(6),
    "zero": np.zeros((6, 6)),
    "jordan": np.eye(6) + np.eye(6, k=1),
    "nilpotent": np.eye(6, k=-1),
    "rank one": np.ones((6, 6)),
    "rotations": np.kron(np.eye(3), [[0, 1], [-1, 0]]),
    "huge": normal(6, 6) * 1e30,
    "tiny": normal(6, 6) * 1e-30,
}


def assert_small(residual, a):
    scale = np.abs(a).max((-2, -1), keepdims=True).astype(float)
    np.testing.assert_array_less(np.abs(residual) / np.where(scale == 0, 1, scale), 1e-5)


@DTYPES
def test_schur_form(dtype):
    a = np.stack([*HARD.values(), normal(6, 6, dtype=dtype)]).astype(dtype)
    t, q = run_plain(linalg.schur, a)
    assert_small(q @ t @ adjoint(q) - a, a)
    assert_small(adjoint(q) @ q - np.eye(6), q)
    assert not np.tril(t, -1 if dtype == np.complex64 else -2).any()
    for index, k in zip(*np.nonzero(t.diagonal(-1, 1, 2))):  # LAPACK's form of a conjugate pair
        (p, b), (c, d) = t[index, k : k + 2, k : k + 2]
        assert p == d and np.sign(b) == -np.sign(c)


@DTYPES
def test_eigenvectors(dtype):
    a = np.stack([*HARD.values(), normal(6, 6, dtype=dtype)]).astype(dtype)
    values, left, right = run_plain(linalg.eig, a, shapes=["b, n + 1, n + 1"])
    assert_small(a @ right - right * values[:, None], a)
    assert_small(adjoint(left) @ a - values[..., None] * adjoint(left), a)
    np.testing.assert_allclose(np.linalg.norm([left, right], axis=-2), 1, rtol=1e-5)


@pytest.mark.slow
def test_real_matrices_have_exact_conjugate_pairs():
    def spectrum(a):
        values = jnp.sort(jnp.linalg.eigvals(a))
        return values, values.imag == 0

    check(spectrum, normal(7, 7))
    check(spectrum, np.full((7, 7), np.nan, np.float32))


def test_perturbed_tridiagonal_solve_stays_finite():
    ones = np.ones(2, np.float32)
    solve = functools.partial(LINALG["tridiagonal_solve"], ones, ones, ones, normal(2, 1))
    assert np.isnan(solve(perturb_singular=False)).all()
    x = solve(perturb_singular=True)
    np.testing.assert_allclose(x[0], -x[1], rtol=1e-5)  # the null vector, hugely scaled


def test_empty_matrices():
    def decompose(a):
        return linalg.svd(a), linalg.qr(a), linalg.lu(a), linalg.eig(a.T @ a), linalg.schur(a[:0])

    check(decompose, normal(3, 0))


@pytest.mark.parametrize("dtype", [np.float32, slow(np.float64)])
def test_fourier_transforms(dtype):
    def transforms(x):
        z = jnp.fft.fft(x)
        return (
            [z, jnp.fft.ifft2(z), jnp.fft.rfft(x), jnp.fft.rfftn(x), jnp.fft.fftn(z)],
            [jnp.fft.irfft(z, 7), jnp.fft.irfftn(z), jnp.fft.irfft2(z)],
            jax.grad(lambda x: jnp.square(abs(jnp.fft.rfft(x))).sum())(x),
        )

    with jax.enable_x64(dtype == np.float64):
        check(transforms, normal(2, 3, 4, 5, dtype=dtype), shapes=["b, h, 4, 5"])


def test_a_spectrogram_in_tflite():
    check(lambda x: abs(jnp.fft.rfft(x)), normal(2, 3, 8), shapes=["b, 3, 8"], run=run_lite)


@pytest.mark.parametrize("fn", [jnp.fft.rfft, jnp.linalg.svdvals])
def test_what_tflite_has_no_op_for(fn):
    check(lambda x: abs(fn(x)), normal(3, 3), run=run_lite)


def test_collectives_on_one_device():
    def talk(x):
        return (
            [lax.psum(x, "i"), lax.pmean(x, "i"), lax.pmax(x, "i") + lax.axis_index("i")],
            [lax.all_gather(x, "i", axis=1), lax.all_gather(x, "i", tiled=True)],
            [lax.psum_scatter(x[None], "i"), lax.all_to_all(x[None], "i", 0, 1)],
            [lax.ppermute(x, "i", [(0, 0)]), lax.ppermute(x, "i", [])],
            jax.vmap(lambda row: lax.psum(row, ("i", "j")), axis_name="j")(x),
        )

    assert_like_jax(jax.pmap(talk, axis_name="i"), normal(1, 2, 3))


def test_gradient_through_shard_map():
    mesh, rows, whole = jax.sharding.Mesh(jax.devices()[:1], ["i"]), jax.P("i"), jax.P()

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(whole, rows), out_specs=whole)
    def loss(w, x):
        return lax.pmean(jnp.tanh(x @ w + jnp.ones(2)).sum(), "i")

    check(jax.value_and_grad(loss), normal(3, 2), normal(4, 3), shapes=[None, "b, 3"])


def test_a_mesh_of_several_devices():
    mesh = jax.sharding.AbstractMesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    total = jax.shard_map(
        lambda x: lax.psum(x, "i"), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P()
    )
    x = normal(4)
    np.testing.assert_array_equal(run_plain(total, x, shapes=["2 * b"])[0], x[:2] + x[2:])
