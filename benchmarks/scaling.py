"""How cost grows with ten times the layers, and with ten times the loop length."""

import dataclasses
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax

from benchmarks import _exporters
from benchmarks._loaded import Loaded
from benchmarks._model import floats
from benchmarks.families import from_linen
from benchmarks.harness import Row, compare, timed
from benchmarks.networks import linen

EXPORTERS = {"jax2tf": _exporters.with_jax2tf, "upstream": _exporters.with_upstream}


def run() -> Iterator[Row]:
    export_time(1)  # The first export pays for imports.
    yield dataclasses.replace(with_growth(export_time(4), export_time(40)), target=0.7)
    yield with_growth(loop_time(100), loop_time(1000))


def with_growth(small: Row, large: Row) -> Row:
    growth = ", ".join(f"{side} {large.costs[side] / small.costs[side]:.1f}x" for side in EXPORTERS)
    return dataclasses.replace(large, note=f"growth from a tenth of the size: {growth}")


def export_time(layers: int) -> Row:
    model = from_linen(linen.VisionTransformer(layers, width=64), floats(32, 32, 3), large=1)
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        for side, export in EXPORTERS.items():
            seconds[side], _ = timed(partial(export, model, Path(folder, side)))
    return Row(f"export a transformer of {layers} layers (only jax2tf verifies it)", seconds)


def loop_time(steps: int) -> Row:
    model = from_linen(linen.LstmTagger(), floats(steps, 80), large=1)
    inputs = model.example(1)
    with tempfile.TemporaryDirectory() as folder:
        loaded = {side: Loaded(save(model, Path(folder, side))) for side, save in EXPORTERS.items()}
    sides = {side: one.bind(inputs) for side, one in loaded.items()}
    return compare(f"lstm, {steps} steps", sides, jax.jit(model.fn)(model.params, *inputs))
