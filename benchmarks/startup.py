"""The wait from starting to load a model until its first answer, in a new process."""

from collections.abc import Iterator

import jax

from benchmarks._contest import our_export, upstream_exports
from benchmarks._loaded import first_answer
from benchmarks.families import MODELS, select
from benchmarks.harness import Row, check, in_fresh_process

STARTS = 2


def run(*names: str) -> Iterator[Row]:
    for _, name in select(names or ("mobilenet", "minilm")):
        model = MODELS[name]()
        inputs = model.example(1)
        expected = jax.jit(model.fn)(model.params, *inputs)
        with_variables, *_ = upstream_exports(name, model)
        paths = {"jax2tf": our_export(name, model), "upstream": with_variables / "1"}
        waits: dict[str, list[float]] = {side: [] for side in paths}
        for side, path in STARTS * list(paths.items()):
            seconds, answer = in_fresh_process(first_answer, path, inputs)
            check(f"{name}, {side}", answer, expected)
            waits[side].append(seconds)
        best = {side: min(seconds) for side, seconds in waits.items()}
        yield Row(f"{name}, load and first answer", best, target=1)
