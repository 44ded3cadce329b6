import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

from tests.support.optimized import check, needs_onednn, rand, run_optimized

KEY = jax.random.key(0)


class Block(nn.Module):
    groups: int = 1

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (3,) * (x.ndim - 2), feature_group_count=self.groups, use_bias=False)(x)
        return nn.relu6(nn.BatchNorm(use_running_average=True)(x))


def trained(block, x):
    return jax.tree.map(lambda v: v + np.abs(rand(*v.shape)), block.init(KEY, x))


@pytest.mark.parametrize(
    ("groups", "shape", "kernel"),
    [
        (1, (2, 6, 6, 8), "Conv2D"),
        (1, (2, 6, 8), "Conv2D"),
        pytest.param(8, (2, 6, 6, 8), "DepthwiseConv2dNative", marks=needs_onednn),
    ],
)
def test_batch_norm_folds_into_the_convolution(groups, shape, kernel):
    block, x = Block(groups), rand(*shape)
    x[1, 0] = np.nan
    kernels = check(block.apply, trained(block, x), x)
    assert (kernels[f"{kernel}+BiasAdd"], kernels["ReadVariableOp"]) == (1, 2)
    assert not {"Mul", "AddV2", "Rsqrt"} & kernels.keys()
    assert kernels["Sub"] == 1  # of shapes, in the guard against an empty batch


def test_equal_programs_agree_on_the_keys_of_folded_weights():
    block, x = Block(), rand(1, 4, 4, 8)
    params = trained(block, x)
    first, second = (run_optimized(block.apply, params, x).program.weights for _ in range(2))
    assert [w.key for w in first] == [w.key for w in second]
    assert len({w.key for w in first}) == 2


def test_channels_first_network_transposes_only_its_input():
    def net(convs, x):
        x = jax.nn.relu(convs[0](x))
        gate = jax.nn.sigmoid(x.mean((1, 2), keepdims=True))
        x = jnp.concatenate([x * gate, jnp.flip(x, 2)])[2:10]
        x = eqx.nn.MaxPool2d(2, 2)(jnp.pad(x, ((0, 0), (1, 1), (0, 2))))
        return (x + convs[1](x)).max((1, 2))

    convs = [eqx.nn.Conv2d(size, 8, 3, padding=1, key=KEY) for size in (3, 8)]
    kernels = check(lambda p, x: jax.vmap(lambda x: net(p, x))(x), convs, rand(2, 3, 8, 10))
    assert kernels["Transpose"] == 1


def test_channels_first_with_a_batch_of_one():
    def net(p, x):
        for _ in range(2):
            x = jnp.tanh(lax.conv(x, p[0], (1, 1), "SAME") + p[1][:, None, None])
        return x

    kernels = check(net, (rand(4, 4, 3, 3) / 6, rand(4)), rand(1, 4, 5, 6), batched=False)
    assert kernels["Transpose"] == 2


def test_colour_normalization_is_stretched_over_rows():
    params = rand(3), rand(3, seed=1)
    kernels = check(lambda p, x: (x - p[0]) / p[1], params, rand(2, 32, 32, 3))
    assert kernels["BroadcastTo"] == 2


def test_other_broadcasts_stay_lazy():
    masked = lambda p, x: jnp.where(x[..., :1] > 0, x, jnp.broadcast_to(p, x.shape) * 2)
    assert "BroadcastTo" not in check(masked, rand(32), rand(2, 4, 32))


@pytest.mark.parametrize("shape", [(2, 5, 3), (2, 5, 4, 3), (1, 2, 3, 4, 3)])
def test_transposed_convolution_stores_its_kernel_flipped(shape):
    rank = len(shape) - 2
    up = lambda kernel, x: jax.lax.conv_transpose(x, kernel, [2] * rank, "SAME")
    kernels = check(up, rand(*[3] * rank, 3, 6), rand(*shape))
    assert not {"Transpose", "ReverseV2"} & kernels.keys()


@pytest.mark.parametrize("padding", [((1, 1), (1, 1)), ((2, 0), (0, 3)), ((4, 4), (5, 1))])
@pytest.mark.parametrize(("batch", "multiplier"), [(2, 1), (2, 2), (0, 1)])
def test_strided_depthwise_convolution_pads_for_itself(padding, batch, multiplier):
    conv = nn.Conv(16 * multiplier, (3, 3), 2, padding, feature_group_count=16)
    x = rand(batch, 10, 12, 16)
    x[:, 0, 0] = np.nan
    kernels = check(lambda p, x: nn.relu6(conv.apply(p, x)), trained(conv, x), x)
    assert "Pad" not in kernels


@pytest.mark.parametrize("padding", ["SAME", "VALID", "CAUSAL", 2])
@pytest.mark.parametrize("length", [9, 10])
def test_strided_depthwise_convolution_of_a_sequence(padding, length):
    conv, x = nn.Conv(8, (3,), 2, padding, feature_group_count=8), rand(2, length, 8)
    assert any(name.startswith("Depthwise") for name in check(conv.apply, trained(conv, x), x))
