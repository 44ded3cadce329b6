import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from tests.support.optimized import check, needs_onednn, rand, run_optimized

X, AFFINE = rand(21, 80, 80) * 3 + 1, (rand(80), rand(80, seed=1))
KEY = jax.random.key(0)


def by_hand(p, x, axis=-1, ddof=0):
    variance = x.var(axis, keepdims=True, ddof=ddof)
    return (x - x.mean(axis, keepdims=True)) / jnp.sqrt(variance + 0.1) * p[0] + p[1]


def like_keras(p, x):
    mean = x.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt(jnp.square(x - mean).mean(-1, keepdims=True) + 1e-3) * p[0]
    return x * scale + (-mean * scale + p[1])


LAYER_NORMS = {
    "by hand": by_hand,
    "keras": like_keras,
    "flax": lambda p, x: nn.LayerNorm().apply({"params": {"scale": p[0], "bias": p[1]}}, x),
    "equinox": lambda p, x: jax.vmap(jax.vmap(eqx.nn.LayerNorm(80)))(x),
    "standardize": lambda p, x: jax.nn.standardize(x) * (1 + p[0]),
    "after a dense layer": lambda p, x: by_hand(p, x @ jnp.outer(*p) + x),
}


@needs_onednn
@pytest.mark.parametrize("name", LAYER_NORMS)
@pytest.mark.parametrize("batched", [True, False])
def test_layer_norm_is_one_kernel(name, batched):
    kernels = check(LAYER_NORMS[name], AFFINE, X, batched=batched)
    assert (kernels["LayerNorm"], kernels["Mean"]) == (1, 0)


@pytest.mark.parametrize("batched", [True, False])
def test_layer_norm_of_a_small_batch_takes_small_steps(batched):
    kernels = check(by_hand, AFFINE, X[:2], batched=batched)
    assert (kernels["LayerNorm"], kernels["Mean"]) == (0, 2)


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda p, x: by_hand(p, x, ddof=1),
        lambda p, x: by_hand(p, x, axis=1),
        lambda p, x: by_hand([v[:, None] for v in p], x),
        lambda p, x: by_hand(p[::-1], x) * p[0] + x,
        lambda p, x: (x - x.mean(-1)[:, None]) * jax.lax.rsqrt(x.var(-1)[:, None] + 0.1),
        lambda p, x: (x + x.mean(-1)[..., None]) * jax.lax.rsqrt(x.var(-1)[..., None] + 0.1),
        lambda p, x: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 0.1) * p[0],
        lambda p, x: jnp.exp(x - x.max(-1)[:, None]) / jnp.exp(x).sum(-1, keepdims=True) / 1e9,
        lambda p, x: jax.nn.softmax(x, axis=1),
    ],
)
def test_lookalikes_keep_their_values(near_miss):
    check(near_miss, AFFINE, X)


def test_norms_take_an_empty_batch_and_special_values():
    x = X.copy()
    x[0, :3, 5] = np.nan, np.inf, -np.inf
    check(by_hand, AFFINE, x)
    check(by_hand, AFFINE, x[:1])
    check(lambda p, x: jax.nn.softmax(by_hand(p, x)), AFFINE, X[:0])


def test_group_norm_makes_few_passes():
    norm = eqx.nn.GroupNorm(2, 8)
    conv = eqx.nn.Conv2d(8, 8, 3, padding=1, key=KEY)
    net = lambda p, x: jax.vmap(lambda x: p[0](p[1](p[0](x))))(x)
    kernels = check(net, (conv, norm), rand(2, 8, 16, 16))
    assert kernels["Transpose"] == 2


def test_attention_uses_native_softmax():
    layer = nn.MultiHeadDotProductAttention(4)
    kernels = check(layer.apply, layer.init(KEY, X), X)
    assert (kernels["Softmax"], kernels["BatchMatMulV2"], kernels["Transpose"]) == (1, 2, 4)
    assert not kernels["Sum"]


@pytest.mark.parametrize("width", [3, 16, 37, 200])
def test_attention_spreads_nan_over_the_whole_row(width):
    scores, rows = np.stack([rand(1400, width)] * 3), np.arange(1400)
    for plane, special in zip(scores, (np.nan, np.inf, -np.inf)):
        plane[rows, rows % width] = special
    scores[2, 0] = -np.inf
    check(lambda values, scores: jax.nn.softmax(scores) @ values, rand(width, 4), scores)


def test_a_decoding_step_uses_the_kernels_that_start_at_once():
    def step(p, query, cache):
        query = by_hand(p, query).reshape(-1, 4, 20)
        weights = jax.nn.softmax(jnp.einsum("bhk,bhsk->bhs", query, cache))
        return jax.nn.silu(jnp.einsum("bhs,bhsk->bhk", weights, cache))

    kernels = check(step, AFFINE, X[:, 0], rand(21, 4, 30, 20))
    assert kernels["BatchMatMulV3"] == 2
    assert not {"LayerNorm", "Softmax", "Swish", "BatchMatMulV2"} & kernels.keys()


def test_a_function_of_a_scalar_mean():
    check(lambda _, x: -x.mean(), (), rand(5), batched=False)


def test_a_residual_that_starts_as_an_image_stays_a_matrix():
    def net(p, x):
        x = jnp.tanh(x).reshape(x.shape[0], -1, 80)
        for _ in range(3):
            x += by_hand(AFFINE, x) @ p
        return x

    graph = run_optimized(net, rand(80, 80) / 9, rand(2, 8, 8, 80)).program.graph
    assert [node.output.ndim for node in graph.nodes if node.op == "add"] == [2, 2, 2]
    check(net, rand(80, 80) / 9, rand(2, 8, 8, 80))
