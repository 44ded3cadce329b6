"""Each rewrite gives JAX's values at sizes far from those that `save` verifies.

A layer is converted once, for `x` of shape (b, n, width). Its width decides which rewrites apply,
and the sizes of each call decide which of their branches run.
"""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax

from tests.support.optimized import rand
from tests.support.plain import plain_function
from tests.support.sampling import slow

# Each side of the thresholds for a small tensor (16), a row to gather (32), a mask to skip (64)
# and a long sum (256 and 384).
WIDTHS = (1, 7, 16, 17, 31, 32, 63, 64, 257, 383, 384)


def weights(*shape, seed=0):
    return rand(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[:-1])))


def normalize(x, axes):
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(axes, keepdims=True) + 1e-3)


def convolve(x, kernel, stride=1):
    options = {"dimension_numbers": ("NWC", "WIO", "NWC")}
    groups = x.shape[-1] // kernel.shape[1]
    kernel = kernel.astype(x.dtype)
    return lax.conv_general_dilated(
        x, kernel, [stride], "SAME", feature_group_count=groups, **options
    )


def layer_norm(x, width):
    return normalize(x, -1) * weights(width) + weights(width, seed=1)


def group_norm(x, width):
    groups = jnp.stack([x, 2 * x[..., ::-1]], 2)
    return normalize(groups, (1, 3)) * weights(2, width)


def batch_norm(x, width):
    return normalize(x, (0, 1)) * weights(width)


def softmax(x, width):
    return jax.nn.softmax(x), jax.nn.softmax(x.mT), jax.nn.log_softmax(x)


def attention(x, width):
    heads = jnp.tanh(x @ weights(width, 2 * width)).reshape(*x.shape[:2], 2, width)
    scores = jnp.einsum("bqhd,bkhd->bhqk", heads[:, :, ::-1], heads) / np.sqrt(width).item()
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), heads)


def mask(x, width):
    return jnp.where(x[..., :1] > 0, x, -9), jnp.where(x[:, :, :1] > 500, 0, x)


def activations(x, width):
    y = x @ weights(width, width) + weights(width)
    names = ("relu", "relu6", "leaky_relu", "gelu", "silu", "hard_swish")
    exact = jax.nn.gelu(y + 1, approximate=False) @ weights(width, 3)
    return [getattr(jax.nn, name)(y) for name in names], exact


def folded_convolution(x, width):
    y = (convolve(x, weights(3, width, 4), 2) - weights(4)) * weights(4, seed=1) + 1
    return jax.nn.relu(y), jax.nn.silu(convolve(x, weights(3, 1, width)) + weights(width))


def pooling(x, width):
    window = (1, 3, 1), (1, 2, 1), "SAME"
    return lax.reduce_window(x, -np.inf, lax.max, *window), x.mean(1), x.sum((0, 2))


def lookups(x, width):
    ids = jnp.floor(jnp.nan_to_num(x[..., 0]) * 3).astype(np.int32)
    rows = [jnp.take(weights(5 + i, width), ids + i, axis=0) for i in range(3)]
    return jnp.concatenate(rows, -1), jnp.take(weights(9, width), ids, axis=0)


def recurrence(x, width):
    def step(state, row):
        state = jnp.tanh(row @ weights(width, 4) + state @ weights(4, 4) / 2)
        return state, state

    return lax.scan(step, jnp.zeros((x.shape[0], 4), x.dtype), x.swapaxes(0, 1))


def cache(x, width):
    def step(t, state):
        keys, query = state
        keys = lax.dynamic_update_slice_in_dim(keys, query[:, None], 7 * t, 1)
        scores = jax.nn.softmax(jnp.einsum("bhk,bshk->bhs", query, keys) / width)
        return keys, jnp.tanh(jnp.einsum("bhs,bshk->bhk", scores, keys) + query)

    keys = jnp.pad(jnp.tanh(jnp.stack([x, -x], 2)), [(0, 0), (0, 1), (0, 0), (0, 0)])
    return lax.fori_loop(0, 3, step, (keys, keys[:, 0]))


LAYERS = (
    *(layer_norm, group_norm, batch_norm, softmax, attention, mask, activations),
    *(folded_convolution, pooling, lookups, recurrence, cache),
)


def cases():
    """Every layer at one large width. The slow tests add two seeded others."""
    for layer in LAYERS:
        rng = random.Random(layer.__name__)
        yield layer, rng.choice([width for width in WIDTHS if width >= 64])
        others = WIDTHS if os.environ.get("JAX2TF_ALL_CASES") else rng.sample(WIDTHS, 2)
        yield from (slow(layer, width) for width in others)


def assert_as_close_as_jax(got, want, truth, label):
    """NaN in the same places, and an error not much above JAX's own."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype), label
    finite = np.isfinite(want)
    scale = np.abs(want[finite]).max(initial=1)
    rounding = np.abs(want[finite] - truth[finite]).max(initial=0)
    np.testing.assert_allclose(got, want, 0, 2e-5 * scale + 10 * rounding, err_msg=label)


@pytest.mark.parametrize(("layer", "width"), list(cases()))
def test_far_sizes(layer, width):
    fn = lambda x: jax.tree.leaves(layer(x, width))
    graph = plain_function(fn, rand(1, 1, width), shapes=["b, n, _"], portable=False)
    reference = jax.jit(fn)

    def check(x, label, truths=None):
        wanted = [np.asarray(want) for want in reference(x)]
        for got, want, truth in zip(graph(tf.constant(x)), wanted, truths or wanted, strict=True):
            assert_as_close_as_jax(got.numpy(), want, truth, f"{label} of shape {x.shape}")

    for sizes in [(0, 3), (1, 1)]:
        check(rand(*sizes, width), "values")
    # Enough rows for the layer norm kernel, and too many for one sum.
    x = rand(2**17 // (259 * max(width, 16)) + 1, 259, width)
    check(x, "values")
    with jax.enable_x64():
        truths = [np.asarray(truth) for truth in reference((x + 1000).astype(float))]
    check(x + 1000, "a large mean", truths)
    x[-1, -1, -1] = x[0, 100, 0] = np.nan
    check(x, "NaN")
