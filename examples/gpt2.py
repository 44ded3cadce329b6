"""distilgpt2 writing text in one graph, with a KV cache. `python -m examples.gpt2 DIR PROMPT`"""

import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax import Array, lax

import jax2tf
from examples import hub
from examples.layers import attend, layer_norm

MODEL = "distilbert/distilgpt2"
HEADS = 12
POSITIONS = 1024
NEW_TOKENS = 20
CANDIDATES = 40
EPSILON = 1e-5

type Cache = tuple[Array, Array]  # One layer's keys and values: (batch, position, width).


def linear(params: hub.Params, x: Array) -> Array:
    return x @ params["weight"] + params["bias"]


def block(
    params: hub.Params, x: Array, start: Array, cache: Cache, padding: Array | None = None
) -> tuple[Array, Cache]:
    projected = linear(params["attn"]["c_attn"], layer_norm(params["ln_1"], x, EPSILON))
    query, key, value = jnp.split(projected, 3, axis=-1)
    keys = lax.dynamic_update_slice_in_dim(cache[0], key, start, axis=1)
    values = lax.dynamic_update_slice_in_dim(cache[1], value, start, axis=1)
    visible = jnp.arange(keys.shape[1]) <= start + jnp.arange(x.shape[1])[:, None]
    if padding is not None:
        visible &= jnp.arange(keys.shape[1]) >= padding[:, None, None, None]
    x += linear(params["attn"]["c_proj"], attend(query, keys, values, HEADS, visible))
    hidden = jax.nn.gelu(linear(params["mlp"]["c_fc"], layer_norm(params["ln_2"], x, EPSILON)))
    return x + linear(params["mlp"]["c_proj"], hidden), (keys, values)


def read(
    params: hub.Params,
    tokens: Array,
    start: Array,
    caches: list[Cache],
    padding: Array | None = None,
) -> tuple[Array, list[Cache]]:
    """Adds `tokens` to the caches at position `start`, and returns the next token's logits.

    `padding` says how many positions at the start of each row are to be ignored.
    """
    words = params["wte"]["weight"]
    x = jnp.take(words, tokens, axis=0)
    positions = start + jnp.arange(tokens.shape[1])
    if padding is not None:
        positions = jnp.maximum(positions - padding[:, None], 0)
    x += jnp.take(params["wpe"]["weight"], positions, axis=0)
    new_caches = []
    for layer, cache in zip(hub.in_order(params["h"]), caches):
        x, cache = block(layer, x, start, cache, padding)
        new_caches.append(cache)
    return layer_norm(params["ln_f"], x[:, -1], EPSILON) @ words.T, new_caches


def sample(key: Array, logits: Array) -> Array:
    """One of the likeliest tokens for each row, drawn by its probability."""
    best, tokens = lax.top_k(logits, CANDIDATES)
    return jnp.take_along_axis(tokens, jax.random.categorical(key, best)[:, None], axis=1)


def generate(params: hub.Params, prompt: Array, seed: Array) -> dict[str, Array]:
    """Continues (batch, length) token ids. The same seed gives the same text."""
    batch, length = prompt.shape
    keys = jax.random.split(jax.random.key(seed), NEW_TOKENS)
    empty = jnp.zeros((batch, length + NEW_TOKENS, params["wte"]["weight"].shape[1]))

    def step(state: tuple[Array, list[Cache]], index: Array) -> tuple[Any, Array]:
        logits, caches = state
        token = sample(keys[index], logits)
        return read(params, token, length + index, caches), token[:, 0]

    state = read(params, prompt, jnp.int32(0), [(empty, empty)] * len(params["h"]))
    _, tokens = lax.scan(step, state, jnp.arange(NEW_TOKENS))
    return {"tokens": tokens.T}


def weights() -> hub.Params:
    params = hub.weights(MODEL)["transformer"]
    for layer in params["h"].values():
        del layer["attn"]["bias"]  # A stored causal mask; `block` computes its own.
    return params


def tokenize(text: str) -> np.ndarray:
    return np.array([hub.tokenizer(MODEL).encode(text).ids], np.int32)


def export(path: str | Path, **options: Any) -> Any:
    """Saves the generator for prompts of any length; `options` go to `jax2tf.save`."""
    return jax2tf.save(
        path,
        generate,
        [tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([], tf.int32)],
        params=weights(),
        polymorphic_shapes=["batch, length", None],
        polymorphic_constraints=[f"length <= {POSITIONS - NEW_TOKENS}"],
        examples=[(tokenize("Once upon a time"), np.int32(0))],
        **options,
    )


if __name__ == "__main__":
    path, text = sys.argv[1:]
    print(export(path))
    model = tf.saved_model.load(path)
    answer = model.signatures["serving_default"](prompt=tokenize(text), seed=0)
    print(text + hub.tokenizer(MODEL).decode(answer["tokens"].numpy()[0].tolist()))
