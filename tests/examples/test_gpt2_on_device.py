"""distilgpt2 with its real weights, in LiteRT."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import gpt2, gpt2_on_device

TOKENS = 12


@pytest.mark.slow
def test_prefill_and_decode_write_the_greedy_text_of_jax(tmp_path):
    params = gpt2.weights()
    report = gpt2_on_device.export(tmp_path / "gpt2.tflite", params)
    assert report.size < 1.01 * sum(array.nbytes for array in jax.tree.leaves(params))
    prefill, decode = gpt2_on_device.load(report.path)
    params, read = jax.device_put(params), jax.jit(gpt2.read)
    empty = jnp.zeros((1, 32, params["wte"]["weight"].shape[1]))
    # The second prompt is the shorter, so it meets what the first has left in the cache.
    for text in ("The history of the printing press begins", "My dog"):
        prompt = gpt2.tokenize(text)
        tokens, start, caches, want = prompt, 0, [(empty, empty)] * len(params["h"]), []
        for _ in range(TOKENS):
            logits, caches = read(params, tokens, start, caches)
            want.append(int(logits.argmax()))
            tokens, start = np.int32([want[-1:]]), start + tokens.shape[1]
        assert len(set(want)) > 4
        assert gpt2_on_device.greedy(prefill, decode, prompt, TOKENS) == want
