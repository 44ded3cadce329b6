"""Times a model's signatures as the server runs them."""

import dataclasses
import time
from collections.abc import Iterator, Sequence

import numpy as np

from jax2tf._base.errors import ModelError, ShapeError
from jax2tf._base.types import NamedArrays, StrPath

from ..store.folder import DRY_RUN_PREFIX, local_path
from ..store.records import sample_inputs
from .engine import Engine
from .session import SessionEngine

_MIN_CALLS = 3


@dataclasses.dataclass(frozen=True)
class Timing:
    """The first call is kept apart, since it optimises or compiles the graph."""

    signature: str
    shapes: dict[str, tuple[int, ...]]
    first_call_ms: float
    p50_ms: float
    p99_ms: float
    calls_per_second: float
    calls: int

    def __str__(self) -> str:
        shapes = ", ".join(f"{name}={list(shape)}" for name, shape in self.shapes.items())
        return (
            f"{self.signature}({shapes}): {self.calls_per_second:,.1f} calls/s, "
            f"p50 {self.p50_ms:.3f} ms, p99 {self.p99_ms:.3f} ms, "
            f"first call {self.first_call_ms:.1f} ms"
        )


def time_model(
    path: StrPath, signature: str | None, batch_sizes: Sequence[int | None], seconds: float
) -> Iterator[Timing]:
    """Times `signature`, or each one, at each batch size. A size of None is the example's own."""
    folder = local_path(path)
    engine = SessionEngine(folder)
    names = [name for name in sorted(engine.signatures) if not name.startswith(DRY_RUN_PREFIX)]
    if signature and signature not in engine.signatures:
        raise ModelError(f"'{folder}' has no signature '{signature}', only {names}.")
    for name in [signature] if signature else names:
        declared = engine.signatures[name].inputs
        batched = [key for key, tensor in declared.items() if tensor.has_rows]
        if any(batch_sizes) and not batched:
            shapes = {key: tensor.shape for key, tensor in declared.items()}
            raise ShapeError(f"{name} has no batch size to set: it takes {shapes}.")
        inputs = {key: x.copy() for key, x in sample_inputs(folder, name, declared)[0].items()}
        for rows in batch_sizes:
            resized = {
                k: np.resize(inputs[k], (rows, *inputs[k].shape[1:])) for k in batched if rows
            }
            yield _timing(engine, name, inputs | resized, seconds)


def time_calls(engine: Engine, signature: str, inputs: NamedArrays, seconds: float) -> list[float]:
    """The milliseconds that each call takes, when they go on for `seconds` after the first."""
    marks = [time.perf_counter()]
    while len(marks) <= _MIN_CALLS or marks[-1] - marks[1] < seconds:
        engine(signature, inputs)
        marks.append(time.perf_counter())
    return (np.diff(marks) * 1000).tolist()


def _timing(engine: Engine, signature: str, inputs: NamedArrays, seconds: float) -> Timing:
    first, *rest = time_calls(engine, signature, inputs, seconds)
    p50, p99 = np.percentile(rest, [50, 99]).tolist()
    shapes = {name: array.shape for name, array in inputs.items()}
    return Timing(signature, shapes, first, p50, p99, 1000 * len(rest) / sum(rest), len(rest))
