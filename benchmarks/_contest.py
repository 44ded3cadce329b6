"""One model, exported and loaded by every bridge in each of its settings."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import _exporters
from benchmarks._loaded import Loaded
from benchmarks._model import Model
from benchmarks.harness import Call, Row, compare, surviving

type Peers = Mapping[str, Sequence[Callable[[Model, Path], Path]]]

UPSTREAM: Peers = {
    "upstream": [_exporters.with_upstream, partial(_exporters.with_upstream, variables=False)]
}
ALL_PEERS: Peers = {**UPSTREAM, "orbax-export": [_exporters.with_orbax]}


def jitted(fn: Callable[..., Any], params: Any, inputs: Sequence[np.ndarray]) -> list[Call]:
    """`jax.jit` with the weights as arguments, and as constants."""
    params, inputs = jax.device_put((params, inputs))
    with_arguments, with_constants = jax.jit(fn), jax.jit(partial(fn, params))
    return [
        lambda: jax.block_until_ready(with_arguments(params, *inputs)),
        lambda: jax.block_until_ready(with_constants(*inputs)),
    ]


class Contest:
    def __init__(self, name: str, model: Model, folder: Path, peers: Peers = ALL_PEERS) -> None:
        self.name, self.model, self.folder = name, model, folder
        self.loaded = {"jax2tf": [Loaded(_exporters.with_jax2tf(model, folder / "jax2tf"))]}
        for peer, settings in peers.items():
            self.loaded[peer] = []
            for index, export in enumerate(settings):
                with surviving(f"{name}, {peer}"):
                    self.loaded[peer].append(Loaded(export(model, folder / f"{peer}{index}")))

    def default(self, batch: int, target: float = 1) -> Row:
        """What `save` writes when it is given no options."""
        inputs = self.model.example(batch)
        sides = {side: [one.bind(inputs) for one in some] for side, some in self.loaded.items()}
        sides["jax.jit"] = jitted(self.model.fn, self.model.params, inputs)
        expected = sides["jax.jit"][0]()
        return compare(f"{self.name}, batch {batch}", sides, expected, target=target)

    def with_option(self, batch: int, option: str, value: str, **settings: Any) -> Row:
        """One of `save`'s options, against upstream as it was. `settings` go to `compare`."""
        inputs = self.model.example(batch)
        options = {option: value, "examples": [inputs]}
        ours = Loaded(_exporters.with_jax2tf(self.model, self.folder / value, **options))
        peers = [one.bind(inputs) for one in self.loaded["upstream"]]
        return compare(
            f'{self.name}, batch {batch}, {option}="{value}"',
            {"jax2tf": ours.bind(inputs), "upstream": peers},
            jax.jit(self.model.fn)(self.model.params, *inputs),
            **settings,
        )
