"""One graph with symbolic sizes gives JAX's results when those turn out to be 0 or 1."""

import jax
import jax.numpy as jnp
import pytest
import tensorflow as tf
from jax import lax

from tests.support.agreement import assert_same
from tests.support.arrays import whole
from tests.support.plain import plain_function
from tests.support.sampling import expressions, sampled

# In x of shape (b, n, 4).
PROGRAMS = expressions("""
x.sum(1); x.max(1, initial=-jnp.inf); x.max(2); x.argmax(2); x.prod((0, 1)); lax.reduce_or(i, [1])
x.cumsum(1); lax.cummax(x, 1); lax.reduce(x, 1.0, lambda a, b: a * b, [0]); x.mean(1)
x.reshape(-1, 2); x.reshape(n, b, 4); x[:, ::-1]; lax.slice(x, (0, 0, 0), x.shape, (2, 2, 2))
jnp.tile(x, (1, 2, 1))
jnp.concatenate([x, x], 1); jnp.unstack(x, axis=2)
lax.pad(x, 1.0, [(1, 0, 0), (2, 1, 0), (0, 0, 1)])
lax.pad(x, 1.0, [(0, 0, 0), (2, 1, 2), (0, 0, 0)]); jnp.tri(n) * b
jnp.broadcast_to(x, (2, 1, b, b, n, 4))
x @ x.mT; x.mT @ x; jnp.einsum("bnd,bne->de", x, x); jnp.einsum("bnd,bnd->bd", x, x); i.mT @ i
jnp.sort(x, 1); jnp.argsort(x, 2); lax.top_k(x, 2); lax.sort((i, x), 0)
jnp.take_along_axis(x, i, 2); jnp.asarray(k[0])[i]; x[..., i.sum()]; x.at[..., i.sum()].set(9)
jnp.zeros(5).at[i].add(x); jnp.zeros(5).at[i].max(x); jnp.ones(5).at[i].set(2)
jnp.ones(5).at[i].apply(jnp.sin)
lax.dynamic_update_slice(jnp.pad(x, 1), x, (1, i.sum(), 0))
lax.dynamic_slice_in_dim(x, i.sum(), 2, 2)
conv(x, k, 1, "SAME"); conv(x, k, 2, "SAME"); conv(x, k, 1, "VALID"); conv(x, k, 2, [(2, 0)])
conv(x, k[:, :1], 1, "SAME")
conv(x, k[:, :1], 1, "VALID"); conv(x, k[:, :2], 1, "SAME"); conv(i, k.astype("i"), 1, "VALID")
lax.conv_transpose(x, k, [2], "SAME")
jax.grad(lambda x, k: conv(x, k, 1, [(2, 0)]).sum(), (0, 1))(x, k)
jax.grad(lambda x, k: conv(x, k, 1, "SAME").sum(), (0, 1))(x, k[:, :1])
pool(x, -jnp.inf, lax.max, "SAME"); pool(x, -jnp.inf, lax.max, "VALID")
pool(x, 0.0, lax.add, "SAME"); pool(x, 0.0, lax.add, "VALID"); pool(x, 1.0, lax.mul, "VALID")
jax.grad(lambda x: pool(x, -jnp.inf, lax.max, "SAME").sum())(x)
jnp.fft.fft(x); jnp.fft.irfft(jnp.fft.rfft(x)); jnp.fft.rfft2(x[..., None] * jnp.ones(2))
jnp.linalg.cholesky(s); jnp.linalg.solve(s, x); jnp.linalg.eigvalsh(s); jnp.linalg.svdvals(x)
jnp.linalg.qr(s)
lax.linalg.tridiagonal_solve(0 * x[..., 0], 9 + x[..., 1], 0 * x[..., 2], x)
jax.random.uniform(jax.random.key(i.sum()), x.shape); jax.nn.softmax(x); jax.nn.softmax(x, 1)
jax.nn.standardize(x)
lax.scan(lambda c, y: (c + y, c), x.sum(0), x); lax.lgamma(x * x + 1)
lax.betainc(2.0, 3.0, abs(x) / 4)
""")
SIZES = [(0, 3), (1, 1), (2, 0)]
# JAX itself works out the size of a dilated axis as if the axis were not empty, so that is refused.
DILATING = ("(2, 1, 2)", "conv_transpose")


def conv(x, kernel, stride, padding):
    options = {
        "dimension_numbers": ("NWC", "WIO", "NWC"),
        "feature_group_count": 4 // len(kernel[0]),
    }
    return lax.conv_general_dilated(x, kernel, [stride], padding, **options)


def pool(x, initial, combine, padding):
    return lax.reduce_window(x, initial, combine, (1, 4, 1), (1, 2, 1), padding)


def program(expression):
    def evaluate(x):
        b, n, _ = x.shape
        given = {"x": x, "b": b, "n": n, "i": x.astype("i"), "k": whole(3, 4, 4)}
        return eval(expression, globals() | given | {"s": x @ x.mT + jnp.eye(n)})

    return evaluate


@pytest.mark.parametrize("expression", sampled(PROGRAMS, quick=20, later=len(PROGRAMS)))
def test_small_sizes(expression):
    fn = program(expression)
    graph = plain_function(fn, whole(2, 3, 4), shapes=["b, n, 4"])
    for sizes in SIZES[:2] if any(name in expression for name in DILATING) else SIZES:
        x = whole(*sizes, 4)
        for got, want in zip(graph(tf.constant(x)), jax.tree.leaves(jax.jit(fn)(x)), strict=True):
            assert_same(got, want, normwise=True, label=f"for b, n = {sizes}")


@pytest.mark.parametrize("expression", [e for e in PROGRAMS if any(name in e for name in DILATING)])
def test_an_empty_axis_cannot_be_dilated(expression):
    graph = plain_function(program(expression), whole(2, 3, 4), shapes=["b, n, 4"])
    with pytest.raises(tf.errors.InvalidArgumentError, match="an_empty_axis_cannot_be_dilated"):
        graph(tf.constant(whole(2, 0, 4)))
