import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from tests.support.optimized import check, needs_onednn, rand, run_optimized

W, B, X = rand(16, 24) / 4, rand(24), rand(2, 5, 16)
KEY = jax.random.key(0)

DENSE = {
    "by hand": (lambda p, x: x @ p[0] + p[1], (W, B)),
    "bias first": (lambda p, x: p[1] + jnp.dot(x, p[0]), (W, B)),
    "torch layout": (lambda p, x: x @ p[0].T + p[1], (W.T, B)),
    "einsum": (lambda p, x: jnp.einsum("oi,bti->bto", p[0], x) + p[1], (W.T, B)),
    "heads": (nn.DenseGeneral((4, 6)).apply, nn.DenseGeneral((4, 6)).init(KEY, X)),
    "equinox": (lambda m, x: jax.vmap(jax.vmap(m))(x), eqx.nn.Linear(16, 24, key=KEY)),
    "scaled": (lambda p, x: ((x @ p[0] - p[1]) * p[1] + 1) / 3, (W, B)),
}


@pytest.mark.parametrize("name", DENSE)
def test_dense_layer_is_one_kernel(name):
    kernels = check(*DENSE[name], X)
    assert kernels["MatMul+BiasAdd"] == 1
    assert not {"Transpose", "AddV2", "Mul", "BroadcastTo", "BatchMatMulV2"} & kernels.keys()


def test_one_row_for_each_example_stays_out_of_the_fused_kernel():
    kernels = check(*DENSE["by hand"], X[:, 0])
    assert (kernels["MatMul"], kernels["BiasAdd"]) == (1, 1)


@pytest.mark.parametrize("leaky", [jax.nn.leaky_relu, lambda x: jnp.where(x < 0, x * 0.2, x)])
def test_leaky_relu_is_a_maximum(leaky):
    kernels = check(*mlp(leaky), X)
    assert (kernels["Maximum"], kernels["SelectV2"]) == (1, 0)


GELUS = {
    "exact": (lambda x: jax.nn.gelu(x, approximate=False), "GeluExact"),
    "erf": (lambda x: x * 0.5 * (1 + jax.lax.erf(x / jnp.sqrt(2.0))), "GeluExact"),
    "tanh": (jax.nn.gelu, "GeluApproximate"),
    "factored": (
        lambda x: 0.5 * x * (1 + jnp.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
        "GeluApproximate",
    ),
}


def mlp(activation):
    return lambda p, x: activation(x @ p[0] + p[1]) @ p[2], (W, B, W.T)


@needs_onednn
@pytest.mark.parametrize("name", GELUS)
def test_gelu_fuses_into_the_product(name):
    activation, fused = GELUS[name]
    assert check(*mlp(activation), X)[f"MatMul+BiasAdd+{fused}"] == 1


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda x: x * 0.5 * (1 + jax.lax.erf(x / 1.41)),
        lambda x: x * 0.5 * (1 - jax.lax.erf(x / 2**0.5)),
        lambda x: 0.5 * x * (1 + jnp.tanh(0.7978845608 * (x + 0.05 * x**3))),
        lambda x: x * jnp.clip(x + 3, 0, 5) / 6,
        lambda x: jnp.where(x >= 0, x, 1.5 * x),
        lambda x: jnp.where(x < 0, x, 0.5 * x),
        lambda x: jnp.where(x > 1, x, 0.5 * x),
    ],
)
def test_lookalike_activations_keep_their_values(near_miss):
    check(*mlp(near_miss), X)


@pytest.mark.parametrize(
    "activation",
    [
        *(jax.nn.relu, jax.nn.relu6, jax.nn.leaky_relu, jax.nn.silu, jax.nn.hard_swish),
        *(jax.nn.gelu, GELUS["exact"][0], jax.nn.softmax, lambda x: jnp.maximum(x, 0.1 * x)),
    ],
)
def test_fused_activations_keep_nan_and_infinity(activation):
    bias = np.resize(np.float32([np.inf, -np.inf, np.nan, 1, -1]), 23)
    check(lambda p, x: activation(x @ p[0] + p[1]), (W[:, :23], bias), X)


def test_shared_weights_are_stored_once():
    def tied(table, ids):
        return (table[ids] @ table.T) * 0.25

    table, ids = rand(50, 8), np.int32([[1, 2], [3, 49]])
    check(tied, table, ids)
    assert [w.value.shape for w in run_optimized(tied, table, ids).program.weights] == [(50, 8)]


def test_quantized_weights_stay_small():
    params = (np.arange(384).reshape(16, 24).astype(np.int8), B)
    layer = lambda p, x: x @ (p[0].astype(jnp.float32) * p[1])
    check(layer, params, X)
    assert np.int8 in [w.value.dtype for w in run_optimized(layer, params, X).program.weights]


def test_bfloat16_stays_narrow_between_products_and_wide_elsewhere():
    def net(p, x):
        return jax.nn.softmax(jax.nn.relu(x @ p[0] + p[1]) @ p[2] + x)

    params = (W, B, W.T / 4)
    assert check(net, params, X, precision="bfloat16", tolerance=2e-2)["Cast"] == 2
    weights = run_optimized(net, params, X, precision="bfloat16").program.weights
    assert {weight.value.dtype.name for weight in weights} == {"bfloat16"}


def test_bfloat16_spares_products_that_ask_for_the_highest_precision():
    check(lambda w, x: jnp.matmul(x, w, precision="highest"), W, X, precision="bfloat16")
