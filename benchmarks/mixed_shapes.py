"""Requests of many shapes to a freshly loaded MiniLM, as an embedding server gets them."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import _exporters
from benchmarks._loaded import Loaded
from benchmarks._model import TOKEN_IDS
from benchmarks.families import MODELS
from benchmarks.harness import Row, check, compare, timed
from examples import minilm

type Request = Sequence[np.ndarray]

REQUESTS = 60
PADDED, UNPADDED = "upstream, padded to powers of two", "upstream as it is"


def requests() -> Iterator[Request]:
    """One to four sentences of 8 to 48 tokens."""
    random = np.random.default_rng(0)
    for shape in random.integers((1, 8), (4, 48), (REQUESTS, 2), endpoint=True):
        yield random.integers(1, TOKEN_IDS, shape, np.int32), np.ones(shape, np.int32)


def ask(model: Loaded, request: Request) -> np.ndarray:
    return model.bind(request)()["embedding"]


def ask_padded(model: Loaded, request: Request) -> np.ndarray:
    padding = [(0, 2 ** (size - 1).bit_length() - size) for size in request[0].shape]
    return ask(model, [np.pad(array, padding) for array in request])[: len(request[0])]


def run() -> Iterator[Row]:
    model = dataclasses.replace(
        MODELS["minilm"](),
        inputs=minilm.INPUTS,
        shapes="batch, length",
        constraints=minilm.CONSTRAINTS,
    )
    with tempfile.TemporaryDirectory() as folder:
        ours = Loaded(_exporters.with_jax2tf(model, Path(folder, "jax2tf")))
        path = _exporters.with_upstream(model, Path(folder, "upstream"))
        padded, unpadded = Loaded(path), Loaded(path)
    sides: dict[str, Callable[[Request], Any]] = {
        "jax2tf": lambda request: ask(ours, request),
        PADDED: lambda request: ask_padded(padded, request),
        UNPADDED: lambda request: ask(unpadded, request),
    }
    for side in sides.values():
        side([np.ones((1, 4), np.int32)] * 2)

    traffic = list(requests())
    totals, expected = dict.fromkeys(sides, 0.0), []
    for request in traffic:
        answers = {}
        for name, side in sides.items():
            seconds, answers[name] = timed(partial(side, request))
            totals[name] += seconds
        # A shape's first call is what is measured, so it can only be checked afterwards.
        check("mixed shapes", answers["jax2tf"], answers[UNPADDED])
        expected.append(answers[UNPADDED])
    work = f"minilm, {REQUESTS} requests of mixed shapes"
    shapes = {request[0].shape for request in traffic}
    note = f"{len(shapes)} shapes: 1 to 4 sentences of 8 to 48 tokens"
    yield Row(f"{work}, with their compiles", totals, target=10, note=note)

    again = {name: lambda side=side: list(map(side, traffic)) for name, side in sides.items()}
    yield compare(f"{work}, every shape seen before", again, expected, target=1.2)
