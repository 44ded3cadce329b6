"""One model, exported and loaded by both bridges in each of their settings."""

import functools
import multiprocessing
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import _exporters
from benchmarks._loaded import Loaded
from benchmarks._model import Model
from benchmarks.families import MODELS
from benchmarks.harness import Call, Row, compare, surviving

WITHOUT_XLA = "jax2tf without XLA"
UPSTREAM_SETTINGS = ("variables", "constants")
_FOLDER = tempfile.TemporaryDirectory()


def jitted(fn: Callable[..., Any], params: Any, inputs: Sequence[np.ndarray]) -> list[Call]:
    """`jax.jit` with the weights as arguments, and as constants."""
    params, inputs = jax.device_put((params, inputs))
    with_arguments, with_constants = jax.jit(fn), jax.jit(functools.partial(fn, params))
    return [
        lambda: jax.block_until_ready(with_arguments(params, *inputs)),
        lambda: jax.block_until_ready(with_constants(*inputs)),
    ]


def base_path(name: str, setting: str) -> Path:
    """Where a run keeps one export of a model, so that several topics can time it."""
    return Path(_FOLDER.name, name, setting)


def _export(path: Path, model: Model, options: dict[str, Any]) -> None:
    """Ours declares the model's two batch sizes as examples."""
    if path.exists():
        return
    if path.name in UPSTREAM_SETTINGS:
        with surviving(f"{path.parent.name}, upstream"):
            _exporters.with_upstream(model, path / "1", variables=path.name == "variables")
    else:
        examples = [model.example(batch) for batch in model.batches]
        _exporters.with_jax2tf(model, path, examples=examples, **options)


def our_export(name: str, model: Model, **options: Any) -> Path:
    path = base_path(name, "-".join(["jax2tf", *options.values()]))
    _export(path, model, options)
    return path


def upstream_exports(
    name: str, model: Model, settings: Sequence[str] = UPSTREAM_SETTINGS
) -> list[Path]:
    """The base paths of upstream's exports, with the weights as variables and as constants."""
    paths = [base_path(name, setting) for setting in settings]
    for path in paths:
        _export(path, model, {})
    return [path for path in paths if path.exists()]


def export_ahead(names: Iterable[str]) -> None:
    """Makes both sides' default exports on all cores, since nothing is being timed yet."""
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_export_both_sides, [Path(_FOLDER.name, name) for name in names]))


def _export_both_sides(folder: Path) -> None:
    model = MODELS[folder.name]()
    for setting in ("jax2tf", *UPSTREAM_SETTINGS):
        _export(folder / setting, model, {})


class Contest:
    def __init__(
        self, name: str, model: Model, upstream_settings: Sequence[str] = UPSTREAM_SETTINGS
    ) -> None:
        self.name, self.model, self._upstream_settings = name, model, upstream_settings
        self.expected = functools.cache(self._expected)

    @functools.cached_property
    def upstream(self) -> list[Loaded]:
        paths = upstream_exports(self.name, self.model, self._upstream_settings)
        return [Loaded(path / "1") for path in paths]

    def _expected(self, batch: int) -> Any:
        return jax.jit(self.model.fn)(self.model.params, *self.model.example(batch))

    def save(self, **options: Any) -> Loaded:
        return Loaded(our_export(self.name, self.model, **options))

    def race(
        self,
        ours: Loaded,
        batch: int,
        label: str = "",
        *,
        both_forms: bool = False,
        **settings: Any,
    ) -> Row:
        """`both_forms` also times our model as a server without XLA runs it."""
        inputs = self.model.example(batch)
        sides = {"jax2tf": ours.bind(inputs), "upstream": [m.bind(inputs) for m in self.upstream]}
        if both_forms:
            sides[WITHOUT_XLA] = ours.without_xla.bind(inputs)
        work = ", ".join(filter(None, [self.name, f"batch {batch}", label]))
        return compare(work, sides, self.expected(batch), **settings)
