"""Networks that the passes were not written for. They are timed and never profiled."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks._model import TOKEN_IDS


class Conformer(nn.Module):
    """A speech encoder: attention and a gated depthwise convolution, between two perceptrons."""

    width: int = 144

    @nn.compact
    def __call__(self, frames: Array) -> Array:
        def perceptron(x: Array) -> Array:
            return nn.Dense(self.width)(nn.swish(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))

        x = nn.relu(nn.Conv(self.width, (3,), 2)(frames))
        for _ in range(3):
            x += perceptron(x) / 2
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
            y = nn.glu(nn.Dense(2 * self.width)(nn.LayerNorm()(x)))
            y = nn.Conv(self.width, (15,), feature_group_count=self.width)(y)
            x += nn.Dense(self.width)(nn.swish(nn.BatchNorm(use_running_average=True)(y)))
            x = nn.LayerNorm()(x + perceptron(x) / 2)
        return nn.log_softmax(nn.Dense(64)(x))


class GraphNetwork(nn.Module):
    """Passes messages along the edges of each graph, and scores the whole graph."""

    @nn.compact
    def __call__(self, nodes: Array, edges: Array) -> Array:
        count = nodes.shape[1]
        senders, receivers = edges[..., 0] % count, edges[..., 1] % count
        at = jax.vmap(lambda x, index: x[index])
        gathered = jax.vmap(lambda x, index: jax.ops.segment_sum(x, index, count))
        x = nn.Dense(64)(nodes)
        for _ in range(3):
            pairs = jnp.concatenate([at(x, senders), at(x, receivers)], axis=-1)
            messages = nn.Dense(64)(nn.relu(nn.Dense(64)(pairs)))
            both = jnp.concatenate([x, gathered(messages, receivers)], axis=-1)
            x = nn.LayerNorm()(x + nn.relu(nn.Dense(64)(both)))
        return nn.Dense(8)(x.mean(1))


class Mixer(nn.Module):
    """Classifies an image with perceptrons alone, across patches and across channels in turn."""

    @nn.compact
    def __call__(self, images: Array) -> Array:
        def perceptron(x: Array, hidden: int) -> Array:
            return nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(hidden)(x)))

        x = nn.Conv(192, (8, 8), 8, padding="VALID")(images)
        x = x.reshape(x.shape[0], -1, 192)
        for _ in range(4):
            x += perceptron(nn.LayerNorm()(x).swapaxes(1, 2), 96).swapaxes(1, 2)
            x += perceptron(nn.LayerNorm()(x), 768)
        return nn.Dense(100)(nn.LayerNorm()(x).mean(1))


class GruClassifier(nn.Module):
    """Reads a text with two recurrent layers, and labels it by its last step."""

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Embed(TOKEN_IDS, 128)(tokens)
        for _ in range(2):
            x = nn.RNN(nn.GRUCell(128))(x)
        return nn.Dense(4)(x[:, -1])


class Forecaster(nn.Module):
    """Predicts a series from its past, with gated causal convolutions of growing reach."""

    @nn.compact
    def __call__(self, series: Array) -> Array:
        x = nn.Dense(64)(series)
        for dilation in (1, 2, 4, 8, 16, 32):
            y = nn.Conv(128, (3,), kernel_dilation=dilation, padding="CAUSAL")(x)
            value, gate = jnp.split(y, 2, axis=-1)
            x += nn.Dense(64)(jnp.tanh(value) * nn.sigmoid(gate))
        return nn.Dense(24)(nn.relu(nn.Dense(128)(x))[:, -1])


class KalmanFilter(nn.Module):
    """Tracks a hidden state of six numbers through a series of single readings."""

    @nn.compact
    def __call__(self, readings: Array) -> Array:
        motion = 0.9 * jnp.eye(6) + self.param("motion", nn.initializers.normal(), (6, 6)) / 20
        sensor = self.param("sensor", nn.initializers.normal(), (6,))

        def step(belief: tuple[Array, Array], reading: Array) -> tuple[tuple[Array, Array], Array]:
            mean, spread = motion @ belief[0], motion @ belief[1] @ motion.T + 0.01 * jnp.eye(6)
            gain = spread @ sensor / (sensor @ spread @ sensor + 0.5)
            mean += gain * (reading - sensor @ mean)
            return (mean, spread - jnp.outer(gain, sensor @ spread)), mean

        track = lambda series: lax.scan(step, (jnp.zeros(6), jnp.eye(6)), series)[1]
        return jax.vmap(track)(readings)
