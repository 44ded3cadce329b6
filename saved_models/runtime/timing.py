"""Times a model's signatures as the server runs them."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from jax2tf._base.errors import ModelError, ShapeError
from jax2tf._base.types import NamedArrays, StrPath

from ..store.folder import DRY_RUN_PREFIX, brief, local_path
from ..store.records import sample_inputs
from .engine import EngineError
from .served import ServedEngine, with_lite
from .session import SessionEngine

_MIN_CALLS = 3
_MIN_ROUNDS, _MAX_ROUNDS = 3, 9
_TURN_SECONDS, _ENOUGH_SECONDS = 0.02, 2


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
    runtime: str

    def __str__(self) -> str:
        shapes = ", ".join(f"{name}={list(shape)}" for name, shape in self.shapes.items())
        return (
            f"{self.signature}({shapes}): {self.calls_per_second:,.1f} calls/s, "
            f"p50 {self.p50_ms:.3f} ms, p99 {self.p99_ms:.3f} ms, "
            f"first call {self.first_call_ms:.1f} ms, in {self.runtime}"
        )


def time_model(
    path: StrPath, signature: str | None, batch_sizes: Sequence[int | None], seconds: float
) -> Iterator[Timing]:
    """Times `signature`, or each one, at each batch size. A size of None is the example's own."""
    folder = local_path(path)
    session = SessionEngine(folder)
    engine = with_lite(session, folder)
    names = [name for name in sorted(session.signatures) if not name.startswith(DRY_RUN_PREFIX)]
    if signature and signature not in session.signatures:
        raise ModelError(f"'{folder}' has no signature '{signature}', only {names}.")
    for name in [signature] if signature else names:
        declared = session.signatures[name].inputs
        batched = [key for key, tensor in declared.items() if tensor.has_rows]
        if any(batch_sizes) and not batched:
            shapes = {key: tensor.shape for key, tensor in declared.items()}
            raise ShapeError(f"{name} has no batch size to set: it takes {shapes}.")
        inputs = {key: x.copy() for key, x in sample_inputs(folder, name, declared)[0].items()}
        for rows in batch_sizes:
            resized = {
                k: np.resize(inputs[k], (rows, *inputs[k].shape[1:])) for k in batched if rows
            }
            try:
                yield _timing(engine, name, inputs | resized, seconds)
            except EngineError as error:
                if not rows:
                    raise
                raise ShapeError(
                    f"{name} fails when {batched} each get {rows} rows, as a ragged or sparse "
                    f"input would. Leave --batch_size out. The cause: {brief(error)}"
                ) from error


def in_turns(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The milliseconds that each call takes. They take turns, since a machine has slow spells."""
    for call in calls.values():
        call()  # it may compile
    turns: dict[str, list[float]] = {name: [] for name in calls}
    start = time.perf_counter()
    for rounds in range(1, _MAX_ROUNDS + 1):
        for name, call in calls.items():
            # The first call of a turn meets cold caches, and other engines' spinning threads.
            turns[name].append(min(_time_calls(call, _TURN_SECONDS, at_least=2)))
        if rounds >= _MIN_ROUNDS and time.perf_counter() - start > _ENOUGH_SECONDS:
            break
    # Other work on the machine only ever adds time.
    return {name: float(np.quantile(times, 0.25)) for name, times in turns.items()}


def _time_calls(call: Callable[[], object], seconds: float, at_least: int) -> list[float]:
    """The milliseconds that each call takes, when they go on for `seconds` after the first."""
    marks = [time.perf_counter()]
    while len(marks) <= at_least or marks[-1] - marks[1] < seconds:
        call()
        marks.append(time.perf_counter())
    return (np.diff(marks) * 1000).tolist()


def _timing(engine: ServedEngine, signature: str, inputs: NamedArrays, seconds: float) -> Timing:
    first, *rest = _time_calls(lambda: engine(signature, inputs), seconds, _MIN_CALLS)
    p50, p99 = np.percentile(rest, [50, 99]).tolist()
    shapes = {name: array.shape for name, array in inputs.items()}
    runtime = "LiteRT" if engine.uses_lite(signature, inputs) else "TensorFlow"
    rate = 1000 * len(rest) / sum(rest)
    return Timing(signature, shapes, first, p50, p99, rate, len(rest), runtime)
