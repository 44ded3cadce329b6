"""Times the engines at each declared shape, as the server would run them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jax2tf._base.types import NamedArrays

from ..formats.saved_model.writer import Written
from ..formats.saved_model.xla_shapes import Shape
from ..runtime.engine import EngineError
from ..runtime.served import LiteShapes
from ..runtime.timing import in_turns
from ..store.engines import LITE_ENGINES, Choice, EngineName
from ..verify.replay import loaded

# Each engine must take less than this share of the time of those before it. XLA is already in
# the model that is timed, while LiteRT adds a copy of the weights, and its threads take cores.
_MARGINS: dict[EngineName, float] = {
    "TensorFlow": 1,
    "plain ops": 1,
    "XLA": 1.05,
    "LiteRT on one thread": 0.9,
    "LiteRT": 0.9,
}
# A server's threads sleep between requests, and waking them takes about this long.
_WAKING_MILLISECONDS = 0.05
_TIMEOUT_SECONDS = 3600  # the server always gives one


class Entry(NamedTuple):
    """A declared shape, with a request that has it."""

    signature: str
    sizes: Shape
    request: NamedArrays

    def choice(self, engine: EngineName) -> Choice:
        shapes = {name: list(array.shape) for name, array in self.request.items()}
        return Choice(self.signature, shapes, engine, {})


def run_contest(
    folder: Path, written: Written, entries: Sequence[Entry], lites: Mapping[EngineName, LiteShapes]
) -> list[Choice]:
    """The winner for each entry, among the forms of the model in `folder` and `lites`."""
    with contextlib.ExitStack() as stack:
        default = stack.enter_context(loaded(folder))
        if written.xla_forms:
            plain = stack.enter_context(loaded(folder))
            plain.use_xla_forms(False)
        choices = []
        for entry in entries:
            form = written.xla_forms.get(entry.signature)
            sessions = {"TensorFlow": default}
            if form and entry.sizes in form.shapes:
                sessions = {"plain ops": plain, "XLA": default}
            calls: dict[str, Callable[[], object]] = {
                name: functools.partial(session, entry.signature, entry.request, _TIMEOUT_SECONDS)
                for name, session in sessions.items()
            }
            for engine, lite in lites.items():
                call = functools.partial(lite.run, entry.signature, entry.request)
                with contextlib.suppress(EngineError):
                    if call() is not None:
                        calls[engine] = call
            choices.append(_winner(entry, in_turns(calls)))
    return choices


def _winner(entry: Entry, milliseconds: Mapping[str, float]) -> Choice:
    times = {engine: milliseconds[engine] for engine in _MARGINS if engine in milliseconds}
    best, *others = times
    for engine in others:
        waking = _WAKING_MILLISECONDS if engine == "LiteRT" and best in LITE_ENGINES else 0
        if times[engine] + waking < _MARGINS[engine] * times[best]:
            best = engine
    rounded = {engine: float(f"{time:.3g}") for engine, time in times.items()}
    return dataclasses.replace(entry.choice(best), milliseconds=rounded)


def without_lite(entry: Entry, choice: Choice) -> Choice:
    """The winner among TensorFlow's forms. It keeps all the timings."""
    times: dict[str, float] = {
        engine: time for engine, time in choice.milliseconds.items() if engine not in LITE_ENGINES
    }
    return dataclasses.replace(choice, engine=_winner(entry, times).engine)
