"""distilgpt2 in LiteRT, with a KV cache as state. `python -m examples.gpt2_on_device FILE TEXT`"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from jax import Array

import jax2tf
from examples import gpt2, hub

CONTEXT = 128  # The tokens that the cache holds: a prompt and what follows it.

type Step = Callable[..., dict[str, Any]]


def signatures(params: hub.Params) -> dict[str, jax2tf.Signature]:
    """`prefill` starts a text from a prompt, and `decode` adds one token. Both give logits."""
    shape = (1, CONTEXT, params["wte"]["weight"].shape[1])
    caches = [(jax.new_ref(jnp.zeros(shape)), jax.new_ref(jnp.zeros(shape))) for _ in params["h"]]
    position = jax.new_ref(jnp.int32(0))

    def read(params: hub.Params, tokens: Array, start: Array) -> dict[str, Array]:
        before = [(keys[...], values[...]) for keys, values in caches]
        logits, after = gpt2.read(params, tokens, start, before)
        for (keys, values), cache in zip(caches, after):
            keys[...], values[...] = cache
        position[...] = start + tokens.shape[1]
        return {"logits": logits}

    def prefill(params: hub.Params, tokens: Array) -> dict[str, Array]:
        return read(params, tokens, jnp.int32(0))

    def decode(params: hub.Params, tokens: Array) -> dict[str, Array]:
        return read(params, tokens, position[...])

    prompt = np.int32([[7454, 2402, 257, 640]])  # "Once upon a time"
    return {
        "prefill": jax2tf.Signature(
            prefill,
            [tf.TensorSpec([1, None], tf.int32)],
            polymorphic_shapes=["1, length"],
            polymorphic_constraints=[f"length <= {CONTEXT}"],
            examples=[prompt],
        ),
        "decode": jax2tf.Signature(
            decode,
            [tf.TensorSpec([1, 1], tf.int32)],
            examples=[np.int32([[11]]), np.int32([[612]])],  # ", there"
        ),
    }


def export(path: str | Path, params: hub.Params, **options: Any) -> Any:
    """`options` go to `jax2tf.save_tflite`."""
    return jax2tf.save_tflite(path, signatures(params), params=params, **options)


def load(path: str | Path, threads: int | None = None) -> tuple[Step, Step]:
    """The two signatures, in one interpreter so that they share the cache."""
    interpreter = Interpreter(str(path), num_threads=threads)
    return interpreter.get_signature_runner("prefill"), interpreter.get_signature_runner("decode")


def greedy(prefill: Step, decode: Step, prompt: np.ndarray, count: int) -> list[int]:
    """The `count` likeliest tokens, one after the other, for a (1, length) prompt."""
    if prompt.shape[1] + count > CONTEXT:
        raise ValueError(f"the prompt and the new tokens must fit in {CONTEXT} positions.")
    tokens = [int(prefill(tokens=prompt)["logits"].argmax())]
    while len(tokens) < count:
        tokens.append(int(decode(tokens=np.int32([tokens[-1:]]))["logits"].argmax()))
    return tokens


if __name__ == "__main__":
    path, text = sys.argv[1:]
    print(export(path, gpt2.weights()))
    tokens = greedy(*load(path), gpt2.tokenize(text), gpt2.NEW_TOKENS)
    print(text + hub.tokenizer(gpt2.MODEL).decode(tokens))
