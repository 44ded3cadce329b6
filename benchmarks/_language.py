"""Real text for the two language models, to measure what a lower precision costs them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from examples import gpt2, hub

# Abraham Lincoln, the Gettysburg Address (1863). It is in the public domain.
TEXT = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, "
    "conceived in Liberty, and dedicated to the proposition that all men are created equal. Now we "
    "are engaged in a great civil war, testing whether that nation, or any nation so conceived and "
    "so dedicated, can long endure. We are met on a great battle-field of that war. We have come "
    "to dedicate a portion of that field, as a final resting place for those who here gave their "
    "lives that that nation might live. It is altogether fitting and proper that we should do "
    "this. But, in a larger sense, we can not dedicate, we can not consecrate, we can not hallow "
    "this ground. The brave men, living and dead, who struggled here, have consecrated it, far "
    "above our poor power to add or detract. The world will little note, nor long remember what we "
    "say here, but it can never forget what they did here. It is for us the living, rather, to be "
    "dedicated here to the unfinished work which they who fought here have thus far so nobly "
    "advanced."
)
SENTENCES = re.split(r"(?<=\.) ", TEXT)
PROMPT, STEPS = 12, gpt2.NEW_TOKENS


def surprise(params: hub.Params, tokens: Array) -> dict[str, Array]:
    """Decodes as `gpt2.generate` does, but follows `tokens`, and gives each one's loss in nats.

    Sampled texts part at the first near tie, so they could not be compared.
    """
    empty = jnp.zeros((*tokens.shape, params["wte"]["weight"].shape[1]))

    def step(state: tuple[Array, list[gpt2.Cache]], index: Array) -> tuple[object, Array]:
        logits, caches = state
        token = lax.dynamic_slice_in_dim(tokens, index, 1, axis=1)
        loss = jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, token, 1)[:, 0]
        return gpt2.read(params, token, index, caches), loss

    caches = [(empty, empty)] * len(params["h"])
    state = gpt2.read(params, tokens[:, :PROMPT], jnp.int32(0), caches)
    return {"loss": lax.scan(step, state, PROMPT + jnp.arange(STEPS))[1].T}


def windows() -> np.ndarray:
    """The text as rows for `surprise`, which overlap by their prompts."""
    (tokens,) = gpt2.tokenize(TEXT)
    return np.lib.stride_tricks.sliding_window_view(tokens, PROMPT + STEPS)[::STEPS].copy()


def perplexity(losses: np.ndarray) -> float:
    return float(np.exp(np.mean(losses)))
