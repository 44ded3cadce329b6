"""What rounding a few parts of the model does to its outputs, measured by running it."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax2tf._base.types import NamedArrays

from ....capture.traced_signature import TracedSignature
from ....runtime.litert import LiteRtEngine
from ....store.records import Case
from ....verify.accuracy import masking_values
from ....verify.compare import distance, is_inexact, magnitudes
from ..flatbuffer import Model, write_model
from .calibration import Calibration
from .graph import Graph, add_output
from .plan import Plan
from .rewriting import Rewriter

_RUINED = 1e3  # the noise of an output that is lost
# A core does some 3e10 multiplications a second, and loads a weight in the time of 100.
_PRODUCTS_IN_A_RUN, _PRODUCTS_IN_ALL_RUNS, _COST_OF_LOADING = 2e9, 4e11, 100
_RUNS = 8, 64  # the fewest and the most for one kind of part
_MOST_CALLS = 32  # of each signature in a run


class Trials:
    """A noise is a squared relative error, so those of independent parts add up."""

    def __init__(self, rewriter: Rewriter, cases: Sequence[Case], most_runs: int) -> None:
        self._rewriter, self._cases, self.most_runs = rewriter, cases, most_runs
        self._base_answers = functools.lru_cache(1)(self._answers)

    def noises[Part](self, base: Plan, field: str, parts: Sequence[Part]) -> dict[Part, float]:
        """What each part adds when it alone is in this field. If many, neighbours share a run."""
        noises: dict[Part, float] = {}
        size = math.ceil(len(parts) / self.most_runs) or 1
        for group in itertools.batched(parts, size, strict=False):
            changes: dict[str, Any] = {field: group}
            answers = self._answers(dataclasses.replace(base, **changes))
            noise = self._noise(answers, self._base_answers(base))
            noises |= dict.fromkeys(group, noise / len(group))
        return noises

    def _answers(self, plan: Plan) -> list[NamedArrays]:
        model = self._rewriter.rewrite(plan)
        for signature in model.signatureDefs:
            _show_scores(model, signature)
        engine = LiteRtEngine(write_model(model))
        return [engine(case.signature, case.inputs) for case in self._cases]

    def _noise(self, answers: list[NamedArrays], before: list[NamedArrays]) -> float:
        """That of the output which suffers most."""
        pairs: dict[tuple[str, str], list[tuple[np.ndarray, np.ndarray]]] = {}
        for case, got, want in zip(self._cases, answers, before, strict=True):
            for name in _telling_outputs(case, want):
                pairs.setdefault((case.signature, name), []).append((got[name], want[name]))
        return max(map(_noise_of_output, pairs.values()), default=0.0)


def affordable_trials(
    rewriter: Rewriter,
    calibration: Calibration,
    functions: Sequence[TracedSignature],
    cases: Sequence[Case],
) -> Trials:
    """Trials on a part of the examples. Work is counted, not timed, so a save is reproducible."""
    products = sum(map(calibration.products, calibration.rows))
    share = min(1, _PRODUCTS_IN_A_RUN / max(products, 1))
    has_state = any(function.traced.written for function in functions)
    chosen: dict[int, Case] = {}
    for function in functions:
        own = [index for index, case in enumerate(cases) if case.signature == function.name]
        count = min(len(own), _MOST_CALLS, max(2, math.ceil(share * len(own))))
        for step in range(count):
            index = own[step if has_state else step * len(own) // count]
            chosen[index] = cases[index]
            if not has_state and _takes_any_rows(function):
                chosen[index] = _some_rows(cases[index], share * len(own) / count)
    sample = [case for _, case in sorted(chosen.items())]
    loading = _COST_OF_LOADING * sum(weight.value.size for weight in rewriter.network.weights)
    work = 1 + loading + products * _size(sample) / _size(cases)
    return Trials(rewriter, sample, int(np.clip(_PRODUCTS_IN_ALL_RUNS / work, *_RUNS)))


def _takes_any_rows(function: TracedSignature) -> bool:
    """Whether every input starts with one free size, which nothing else depends on."""
    shapes = [list(map(str, aval.shape)) or [""] for aval in function.avals]
    first = {shape[0] for shape in shapes}
    if len(first) != 1 or function.signature.polymorphic_constraints:
        return False
    (rows,) = first
    others = " ".join(size for shape in shapes for size in shape[1:])
    return rows.isidentifier() and rows not in re.findall(r"\w+", others)


def _some_rows(case: Case, share: float) -> Case:
    rows = len(next(iter(case.inputs.values())))
    count = min(rows, max(2, math.ceil(share * rows)))
    taken = np.linspace(0, rows - 1, count).astype(int)
    return dataclasses.replace(case, inputs={k: array[taken] for k, array in case.inputs.items()})


def _size(cases: Sequence[Case]) -> int:
    return 1 + sum(array.size for case in cases for array in case.inputs.values())


def _show_scores(model: Model, signature: Any) -> None:
    """A label changes too rarely to tell layers apart, so the scores behind it are returned too."""
    graph = Graph(model, signature.subgraphIndex)
    discrete = {tensor for tensor in graph.table.outputs if not graph.is_float(tensor)}
    scores = set[int]()
    for op in reversed(graph.ops):
        if graph.kind(op) == "REDUCE_MAX":  # of scores that are returned whole
            scores -= set(op.outputs)
        if discrete.intersection(op.outputs) and graph.kind(op) not in ("SHAPE", "WHILE", "IF"):
            computed = [tensor for tensor in op.inputs if graph.value(tensor) is None]
            scores.update(filter(graph.is_float, computed))
            discrete.update(itertools.filterfalse(graph.is_float, computed))
    for tensor in sorted(scores.difference(graph.table.inputs, graph.table.outputs)):
        add_output(model, signature, f"scores {len(signature.outputs)}", tensor)


def _telling_outputs(case: Case, outputs: NamedArrays) -> list[str]:
    names = [name for name in outputs if name not in case.expected or not case.is_free(name)]
    return [name for name in names if is_inexact(outputs[name].dtype)] or names


def _noise_of_output(pairs: list[tuple[np.ndarray, np.ndarray]]) -> float:
    got, want = (np.concatenate([array.ravel() for array in side]) for side in zip(*pairs))
    errors = distance(got, want)
    if not errors.any():
        return 0.0
    if not is_inexact(want.dtype):
        return float(errors.mean()) ** 2
    counts = np.isfinite(want) & ~masking_values(want)
    if np.isinf(errors).any() or not counts.any():
        return _RUINED
    # An offset that all scores share says nothing, so errors are held to the outputs' spread.
    size = max(want[counts].var(dtype=np.float64), 0.01 * np.mean(magnitudes(want[counts]) ** 2))
    return min(float(np.mean(errors[counts] ** 2) / (size or 1e-4)), _RUINED)
