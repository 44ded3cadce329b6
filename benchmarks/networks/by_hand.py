"""Programs in bare JAX, with no layer library."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

type Params = dict[str, Any]
type Cache = list[tuple[Array, Array]]

VOCABULARY = 8000


def decoder_params(layers: int = 4, width: int = 256, heads: int = 4) -> Params:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32) / np.float32(width**0.5)

    def layer() -> Params:
        return {
            **{name: normal(width, heads, width // heads) for name in ("q", "k", "v", "out")},
            **{name: normal(width, 3 * width) for name in ("gate", "up", "down")},
            **{name: 1 + normal(width) for name in ("attention_norm", "mlp_norm")},
        }

    return {
        "embedding": normal(VOCABULARY, width),
        "layers": [layer() for _ in range(layers)],
        "norm": 1 + normal(width),
    }


def rms_norm(x: Array, scale: Array) -> Array:
    return x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * scale


def rotate(x: Array, positions: Array) -> Array:
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 10_000.0 ** (-jnp.arange(half) / half)
    sin, cos = jnp.sin(angles), jnp.cos(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def decode(params: Params, tokens: Array, start: Array | int, cache: Cache) -> tuple[Array, Cache]:
    """The logits that follow `tokens`, which begin at position `start`, and the new cache."""
    positions = start + jnp.arange(tokens.shape[1])
    x = jnp.take(params["embedding"], tokens, axis=0)
    new_cache = []
    for layer, (keys, values) in zip(params["layers"], cache):
        y = rms_norm(x, layer["attention_norm"])
        q, k, v = (jnp.einsum("btd,dhk->bthk", y, layer[name]) for name in "qkv")
        keys = lax.dynamic_update_slice_in_dim(keys, rotate(k, positions), start, axis=1)
        values = lax.dynamic_update_slice_in_dim(values, v, start, axis=1)
        new_cache.append((keys, values))

        scores = jnp.einsum("bthk,bshk->bhts", rotate(q, positions), keys) * q.shape[-1] ** -0.5
        visible = jnp.arange(keys.shape[1]) <= positions[:, None]
        weights = jax.nn.softmax(jnp.where(visible, scores, -1e30))
        x += jnp.einsum(
            "bthk,dhk->btd", jnp.einsum("bhts,bshk->bthk", weights, values), layer["out"]
        )

        y = rms_norm(x, layer["mlp_norm"])
        x += jnp.einsum(
            "btf,df->btd", jax.nn.silu(y @ layer["gate"]) * (y @ layer["up"]), layer["down"]
        )
    return rms_norm(x[:, -1], params["norm"]) @ params["embedding"].T, new_cache


def generate(params: Params, prompt: Array, steps: int = 16) -> Array:
    """Decodes greedily with a Llama-style network, and returns each new token's logit."""
    batch, length = prompt.shape
    empty = jnp.zeros((batch, length + steps, *params["layers"][0]["k"].shape[1:]))

    def step(state: tuple[Array, Cache], position: Array) -> tuple[tuple[Array, Cache], Array]:
        logits, cache = state
        return decode(params, logits.argmax(-1)[:, None], position, cache), logits.max(-1)

    state = decode(params, prompt, 0, [(empty, empty)] * len(params["layers"]))
    return lax.scan(step, state, length + jnp.arange(steps))[1].T


def pendulum(params: Params, state: Array, steps: int = 100) -> Array:
    """Integrates damped pendulums, given as (batch, 2) angles and speeds, by Runge-Kutta."""
    dt = 0.02

    def slope(state: Array) -> Array:
        angle, speed = state[:, 0], state[:, 1]
        return jnp.stack([speed, -params["gravity"] * jnp.sin(angle) - params["drag"] * speed], -1)

    def step(_: Array, state: Array) -> Array:
        k1 = slope(state)
        k2 = slope(state + dt / 2 * k1)
        k3 = slope(state + dt / 2 * k2)
        k4 = slope(state + dt * k3)
        return state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    return lax.fori_loop(0, steps, step, state)
