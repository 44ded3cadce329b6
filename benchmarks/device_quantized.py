"""Quantized TFLite files against the float32 ones: size, speed and accuracy on unseen inputs."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import jax2tf
from benchmarks import _language, _photos
from benchmarks.harness import Row, compare
from examples import hub, imagenet, minilm, mobilenet, resnet


@dataclasses.dataclass
class Job:
    save: Callable[..., Any]  # takes a path and `quantize`
    requests: list[dict[str, np.ndarray]]  # the first one is timed
    expected: np.ndarray  # JAX's answers to all of them
    accuracy: Callable[[np.ndarray, np.ndarray], str]
    shape: str


def run(*names: str) -> Iterator[Row]:
    """Measures the models that are named, or else all three."""
    for name in names or JOBS:
        build, modes = JOBS[name]
        job = build()
        with tempfile.TemporaryDirectory() as folder:
            wide = job.save(Path(folder, "float32"), quantize=None)
            for mode in modes:
                yield from measure(f'{name}, quantize="{mode}"', job, wide, mode, Path(folder))


def measure(work: str, job: Job, wide: Any, mode: str, folder: Path) -> Iterator[Row]:
    narrow = job.save(folder / mode, quantize=mode)
    ours, peer = (
        Interpreter(str(report.path), num_threads=os.cpu_count()).get_signature_runner()
        for report in (narrow, wide)
    )
    got = np.concatenate([value for request in job.requests for value in ours(**request).values()])
    note = job.accuracy(got, job.expected)
    yield Row(f"{work}, file", {"jax2tf": narrow.size, "float32": wide.size}, "bytes", note=note)
    request = job.requests[0]
    sides = {"jax2tf": partial(ours, **request), "float32": partial(peer, **request)}
    expected = job.expected[: len(next(iter(request.values())))]
    yield compare(f"{work}, {job.shape}", sides, expected, tolerance=0.1)


def classifier(network: imagenet.Network, name: str) -> Job:
    params, inputs = hub.weights(name), [tf.TensorSpec([None, imagenet.SIZE, imagenet.SIZE, 3])]
    examples = [(image[None],) for image in _photos.crops(_photos.FOR_CALIBRATION, 16)]
    images = _photos.crops(_photos.FOR_JUDGING, 100)[:, None]
    reference = jax.jit(network)
    return Job(
        partial(jax2tf.save_tflite, fn=network, inputs=inputs, params=params, examples=examples),
        [{"images": image} for image in images],
        np.concatenate([reference(params, image) for image in images]),
        top_classes,
        "batch 1",
    )


def top_classes(got: np.ndarray, want: np.ndarray) -> str:
    kept = (got.argmax(1) == want.argmax(1)).sum()
    error = abs(got - want).mean() / abs(want).mean()
    return f"JAX's top class on {kept} of {len(want)} crops; logits off by {error:.1%}"


def encoder() -> Job:
    params = hub.weights(minilm.MODEL)
    ids, mask = minilm.tokenize(_language.SENTENCES[3:])
    save = partial(
        jax2tf.save_tflite,
        fn=minilm.minilm,
        inputs=minilm.INPUTS,
        params=params,
        examples=[minilm.tokenize(_language.SENTENCES[:3])],
        polymorphic_shapes=minilm.SHAPES,
        polymorphic_constraints=minilm.CONSTRAINTS,
    )
    return Job(
        save,
        [{"input_ids": ids, "attention_mask": mask}],
        np.asarray(jax.jit(minilm.minilm)(params, ids, mask)["embedding"]),
        least_cosine,
        "{} sentences of {} tokens".format(*ids.shape),
    )


def least_cosine(got: np.ndarray, want: np.ndarray) -> str:
    return f"least cosine with JAX over {len(want)} sentences {(got * want).sum(1).min():.4f}"


JOBS: dict[str, tuple[Callable[[], Job], tuple[str, ...]]] = {
    "resnet": (partial(classifier, resnet.resnet, resnet.MODEL), ("int8",)),
    "mobilenet": (partial(classifier, mobilenet.mobilenet, mobilenet.MODEL), ("int8",)),
    "minilm": (encoder, ("int8",)),
}
