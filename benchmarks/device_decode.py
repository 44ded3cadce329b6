"""distilgpt2 decoding in LiteRT with its cache as state, and the memory of a TFLite export."""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np

import jax2tf
from benchmarks.export import peak_memory
from benchmarks.harness import Row, in_fresh_process, interleave
from examples import gpt2, gpt2_on_device, hub, minilm

PROMPT = "The history of the printing press begins"
TOKENS = 32


def run(*quantizations: str) -> Iterator[Row]:
    """Quantizing takes long, so it must be asked for, as in `device_decode:dynamic`."""
    params, prompt = gpt2.weights(), gpt2.tokenize(PROMPT)
    on_device = jax.device_put(params)
    entries = gpt2_on_device.signatures(params).values()
    in_jax = [partial(_as_numpy, jax.jit(entry.fn), on_device) for entry in entries]
    expected = gpt2_on_device.greedy(*in_jax, prompt, TOKENS)
    weights = sum(array.nbytes for array in jax.tree.leaves(params))
    with tempfile.TemporaryDirectory() as folder:
        for quantize in quantizations or [None]:
            work = f"distilgpt2 in LiteRT, {quantize or 'float32'}"
            report = gpt2_on_device.export(Path(folder, work), params, quantize=quantize)
            yield Row(f"{work}, size", {"jax2tf": report.size, "weights": weights}, "bytes")
            sides = {"jax2tf": gpt2_on_device.load(report.path, os.cpu_count()), "jax.jit": in_jax}
            agreed = _agreement(*sides["jax2tf"], prompt, expected)
            if quantize is None and agreed < TOKENS:
                raise AssertionError(f"{work} does not write JAX's text")
            calls = [partial(gpt2_on_device.greedy, *s, prompt, TOKENS) for s in sides.values()]
            seconds = {side: total / TOKENS for side, total in zip(sides, interleave(calls))}
            note = f"{agreed} of {TOKENS} greedy tokens are JAX's; the peer is float32"
            yield Row(f"{work}, for each token", seconds, note=note)
        added = in_fresh_process(export_minilm, Path(folder, "minilm.tflite"))
    note = "above the imports, with its 90 MB of weights"
    yield Row("minilm to TFLite, peak memory of the export", {"jax2tf": added}, "bytes", note=note)


def _as_numpy(fn: gpt2_on_device.Step, params: hub.Params, tokens: np.ndarray) -> dict:
    return jax.device_get(fn(params, tokens))


def _agreement(
    prefill: gpt2_on_device.Step, decode: gpt2_on_device.Step, prompt: np.ndarray, text: list[int]
) -> int:
    """How many tokens of `text` the model would choose, each after the ones before it."""
    answers = [prefill(tokens=prompt), *(decode(tokens=np.int32([[t]])) for t in text[:-1])]
    return sum(int(answer["logits"].argmax()) == token for answer, token in zip(answers, text))


def export_minilm(path: Path) -> int:
    save = jax2tf.save_tflite  # which imports TensorFlow
    imports = peak_memory()
    save(
        path,
        minilm.minilm,
        minilm.INPUTS,
        hub.weights(minilm.MODEL),
        polymorphic_shapes=minilm.SHAPES,
        polymorphic_constraints=minilm.CONSTRAINTS,
    )
    return peak_memory() - imports
