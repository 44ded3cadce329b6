"""Times the sides of a comparison in turns, after checking that they give the same answer.

A topic is a module of this package with a function `run()` that yields `Row`s.
"""

import contextlib
import math
import multiprocessing
import operator
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

type Call = Callable[[], Any]

ROUNDS = 21
# A slow call is steady, and leaves early.
FEWEST_ROUNDS, ENOUGH_SECONDS = 3, 1.5


@dataclass(frozen=True)
class Row:
    """What a piece of work costs each side. Ours comes first, then the peer to beat."""

    work: str
    costs: Mapping[str, float]
    unit: Literal["seconds", "bytes", "relative"] = "seconds"
    target: float | None = None  # The gain that we aim for.
    note: str = ""

    @property
    def gain(self) -> float | None:
        """The peer's cost over ours."""
        ours, *peers = self.costs.values()
        return peers[0] / ours if peers else None


def compare(
    work: str,
    sides: Mapping[str, Call | Sequence[Call]],
    expected: Any,
    *,
    tolerance: float = 1e-4,
    target: float | None = None,
    note: str = "",
) -> Row:
    """Seconds per call. A side given as several settings is reported at its best one.

    Each call must return its finished result, which is checked against `expected` first. A peer
    that fails in every setting is left out, and the row's note says so.
    """
    ours = next(iter(sides))
    settings = []
    for name, side in sides.items():
        for call in [side] if callable(side) else side:
            with contextlib.nullcontext() if name == ours else surviving(f"{work}, {name}"):
                check(f"{work}, {name}", call(), expected, tolerance)
                settings.append((name, call))
    best: dict[str, float] = {}
    for (name, _), seconds in zip(settings, interleave([call for _, call in settings])):
        best[name] = min(seconds, best.get(name, math.inf))
    notes = [note, *(f"{name} failed" for name in sides if name not in best)]
    has_peer_to_beat = list(best)[:2] == list(sides)[:2]
    return Row(
        work, best, target=target if has_peer_to_beat else None, note="; ".join(filter(None, notes))
    )


@contextlib.contextmanager
def surviving(name: str) -> Iterator[None]:
    """Reports a peer's failure and goes on."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())
        print(f"{name} failed: {type(error).__name__}: {cause:.300}", file=sys.stderr)


def check(name: str, outputs: Any, expected: Any, tolerance: float = 1e-4) -> None:
    """Holds each output to `tolerance`, relative to the largest value expected of it."""
    from jax import tree  # Here, so that a process that measures TensorFlow alone has no JAX.

    for got, want in zip(tree.leaves(outputs), tree.leaves(expected), strict=True):
        got, want = np.asarray(got), np.asarray(want)
        if np.issubdtype(want.dtype, np.inexact):
            margin = tolerance * np.abs(want).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=0, atol=margin, err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, err_msg=name)


def interleave(calls: Sequence[Call], turn_seconds: float = 0.04) -> list[float]:
    """Each call's time, from rounds in which all take a turn."""
    turns: list[list[float]] = [[] for _ in calls]
    sides, order = list(zip(calls, turns)), random.Random(0)
    for _ in range(ROUNDS):
        # A side is slowed by the one before it, whose threads may still spin.
        for call, medians in order.sample(sides, len(sides)):
            if _has_enough(medians):
                continue
            deadline = time.perf_counter() + turn_seconds
            samples = [timed(call)[0]]
            while time.perf_counter() < deadline:
                samples.append(timed(call)[0])
            medians.append(statistics.median(samples))
        if _has_enough(turns[0]):
            break
    return paired_medians(turns)


def _has_enough(times: Sequence[float]) -> bool:
    return len(times) >= FEWEST_ROUNDS and sum(times) > ENOUGH_SECONDS


def paired_medians(turns: Sequence[Sequence[float]]) -> list[float]:
    """The first side's median, and each other side's by its median ratio to that within a round.

    A virtual machine switches between faster and slower spells, and medians that are taken apart
    may each come from a different one.
    """
    first = turns[0]
    ratios = [statistics.median(map(operator.truediv, side, first)) for side in turns]
    return [ratio * statistics.median(first) for ratio in ratios]


def timed(call: Call) -> tuple[float, Any]:
    """The seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a module-level function in a new Python, for cold starts and peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()
