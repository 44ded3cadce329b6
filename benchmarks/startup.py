"""The wait from starting to load a model until its first answer, in a new process."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from benchmarks import _exporters
from benchmarks._loaded import first_answer
from benchmarks.families import MODELS, select
from benchmarks.harness import Row, check, in_fresh_process

STARTS = 2


def run(*names: str) -> Iterator[Row]:
    for _, name in select(names or ("mobilenet", "minilm")):
        model = MODELS[name]()
        inputs = model.example(1)
        expected = jax.jit(model.fn)(model.params, *inputs)
        with tempfile.TemporaryDirectory() as folder:
            paths = {
                "jax2tf": _exporters.with_jax2tf(model, Path(folder, "jax2tf")),
                "upstream": _exporters.with_upstream(model, Path(folder, "upstream")),
            }
            waits: dict[str, list[float]] = {side: [] for side in paths}
            for side, path in STARTS * list(paths.items()):
                seconds, answer = in_fresh_process(first_answer, path, inputs)
                check(f"{name}, {side}", answer, expected)
                waits[side].append(seconds)
        best = {side: min(seconds) for side, seconds in waits.items()}
        yield Row(f"{name}, load and first answer", best, target=1)
