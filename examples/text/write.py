"""distilgpt2: prompts in, text out. `python -m examples.text.write DIR`"""

import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import tensorflow as tf
from jax import Array, lax

import jax2tf
from examples import gpt2, hub
from examples.text.byte_pairs import BytePairs

END = 50256  # the id of <|endoftext|>
CONSTRAINTS = [f"length <= {gpt2.POSITIONS - gpt2.NEW_TOKENS}"]


def pad_left(prompts: tf.RaggedTensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Rows that end in the same column, and their own lengths. An empty prompt becomes END."""
    lengths = tf.maximum(prompts.row_lengths(), 1)
    places = prompts.row_limits()[:, None] + tf.range(-tf.reduce_max(lengths), 0)
    places = tf.where(places >= prompts.row_starts()[:, None], places + 1, 0)
    return tf.gather(tf.concat([[END], prompts.values], 0), places), tf.cast(lengths, tf.int32)


def sample(key: Array, logits: Array) -> Array:
    """One of a row's likeliest tokens, drawn by its probability.

    The noise belongs to a token and not to its rank, which rounding may change in a near tie.
    """
    best, tokens = lax.top_k(logits, gpt2.CANDIDATES)
    noise = jax.vmap(lambda token: jax.random.gumbel(jax.random.fold_in(key, token)))(tokens)
    return tokens[jnp.argmax(best + noise)]


def complete(params: hub.Params, prompts: Array, lengths: Array, seeds: Array) -> Array:
    """The tokens that follow each row of `pad_left`. They depend on that row and its seed alone."""
    batch, length = prompts.shape
    padding = length - lengths
    keys = jax.vmap(lambda seed: jax.random.split(jax.random.key(seed), gpt2.NEW_TOKENS))(seeds)
    empty = jnp.zeros((batch, length + gpt2.NEW_TOKENS, params["wte"]["weight"].shape[1]))

    def step(state: tuple[Array, list[gpt2.Cache]], index: Array) -> tuple[Any, Array]:
        logits, caches = state
        token = jax.vmap(sample)(keys[:, index], logits)
        return gpt2.read(params, token[:, None], length + index, caches, padding), token

    state = gpt2.read(params, prompts, jnp.int32(0), [(empty, empty)] * len(params["h"]), padding)
    tokens = lax.scan(step, state, jnp.arange(gpt2.NEW_TOKENS))[1].T
    return jnp.where(jnp.cumsum(tokens == END, axis=1) > 0, END, tokens)


def export(path: str | Path, **options: Any) -> Any:
    """Saves the generator with its tokenizer; `options` go to `jax2tf.save`."""
    tokenizer = BytePairs(hub.tokenizer_settings(gpt2.MODEL))
    return jax2tf.save(
        path,
        complete,
        [tf.TensorSpec([None], tf.string, "prompt"), tf.TensorSpec([None], tf.int32, "seed")],
        params=gpt2.weights(),
        preprocess=lambda prompt, seed: (*pad_left(tokenizer.encode(prompt)), seed),
        postprocess=lambda tokens: {"text": tokenizer.decode(tokens)},
        polymorphic_shapes=["batch, length", "batch", "batch"],
        polymorphic_constraints=CONSTRAINTS,
        examples=[(["Once upon a time", "The"], [0, 1])],
        independent_rows=True,  # Each row has its own seed, and the padding is masked.
        **options,
    )


if __name__ == "__main__":
    print(export(sys.argv[1], version="next"))
