"""Finding Python branches on an open size, which a trace takes one way for every size.

JAX answers `length == 1` with False and `length > 0` with True, whatever the length will be. So the
function is traced again with the answers that other sizes would give. If that changes the program,
it is refused.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ..._base.dtypes import is_key
from ..._base.errors import ShapeError
from ..._base.jaxprs import constants
from ..._base.shapes import whole_size_variables
from ..._base.sizes import Sizes
from ..._base.types import Shape
from ..._compat.jax.exports import explicit_constraints
from ..._compat.jax.jaxprs import dimension_variables
from ..._compat.jax.tracing import Question
from .recorder import Branch, Observed, Recorder, Trace, Values, observe, refusal
from .search import SizeSearch

# Where to look for sizes at which a question has the other answer: a first axis, and the others.
_STARTS = ((3, 8), (1, 1), (64, 64))
_MAX_TRACES = 32


@dataclasses.dataclass
class BranchCheck:
    """Explores the other paths through the function that `trace` gave `first` for."""

    first: Observed[Any]
    trace: Trace[Any]
    avals: Sequence[Any]
    search: SizeSearch

    def run(self) -> None:
        """Raises unless every path that some sizes take gives the same program, or an error."""
        if not self.search.names:
            return
        self._check_comparisons(list(self.first.recorder.branches))
        if self.first.recorder.failed_lines:
            self._check_exceptions()

    def _check_exceptions(self) -> None:
        """Code that catches an error branches too, if only some sizes raise that error."""
        probes = [dict.fromkeys(self.search.names, size) for size in (1, 2)]
        probes += filter(None, (self.search.near(*sizes) for sizes in _STARTS))
        runs = [(v, run) for v in filter(self.search.allows, probes) if (run := self._at(v))]
        for line in sorted(self.first.recorder.failed_lines):
            passing = [values for values, run in runs if line not in run.recorder.failed_lines]
            if 0 < len(passing) < len(runs):
                where = _described(passing[0], self.search.names)
                cause = f"catches an error for some values of an open size, but not at {where}"
                raise refusal(line, cause)

    def _check_comparisons(self, branches: Sequence[Branch]) -> None:
        known = dict.fromkeys(branches)
        pending: list[tuple[Branch, Values | None]] = [(branch, None) for branch in branches]
        explored: list[Values] = []
        invalid: list[Values] = []
        while pending:
            branch, start = pending.pop()
            if start and branch.is_reversed_at(start):
                continue
            others = list(self._reversing(branch, start, list(known)))
            if not (start or others or _is_settled(branch.question)) and self._matters(branch):
                raise _refusal(branch, None)
            for values in others:
                path = [b.is_reversed_at(values) for b in known]
                if values in invalid:
                    continue
                if any(path == [b.is_reversed_at(other) for b in known] for other in explored):
                    break
                if len(explored) == _MAX_TRACES:
                    raise _refusal(branch, values)
                recorder = Recorder(functools.partial(Branch.is_reversed_at, values=values))
                if self._gives_same_program(recorder):
                    known |= recorder.branches
                    explored.append(values)
                    pending += [(other, values) for other in recorder.branches]
                    break
                if self._at(values):
                    taken = [b for b in recorder.branches if b.is_reversed_at(values)]
                    raise _refusal(next(filter(self._matters, taken), branch), values)
                invalid.append(values)  # the function refuses these sizes, so it has no answer

    def _reversing(
        self, branch: Branch, start: Values | None, known: Sequence[Branch]
    ) -> Iterator[Values]:
        """Sizes that the model accepts, and that reverse `branch` besides what `start` does."""
        question = branch.question
        zeros = {name: 0 for name, value in (start or {}).items() if not value}
        found = []
        if not _is_settled(question):
            kept = [b.question for b in known if start and b.is_reversed_at(start)]
            kept = [q for q in kept if zeros.keys().isdisjoint(dimension_variables(q.size))]
            near = (self.search.near(*sizes, question, *kept) for sizes in _STARTS)
            found = [values | zeros for values in near if values]
        may_be_zero = sorted(whole_size_variables(self.avals) & dimension_variables(question.size))
        if may_be_zero and (usual := start or self.search.near(*_STARTS[0])):
            found += [usual | {name: 0} for name in may_be_zero]
            found.append(usual | dict.fromkeys(may_be_zero, 0))
        return (v for v in found if branch.is_reversed_at(v) and self.search.allows(v))

    def _matters(self, branch: Branch) -> bool:
        return not self._gives_same_program(Recorder(lambda other: other == branch))

    def _gives_same_program(self, recorder: Recorder) -> bool:
        other = self._observe(_in_new_scope([aval.shape for aval in self.avals]), recorder)
        if other is None or other.traced.layout != self.first.traced.layout:
            return False
        rules = [(a, b) for a, b in zip(self.first.rules, other.rules) if a and b]
        pairs = [(self.first.traced.jaxpr, other.traced.jaxpr), *rules]
        return all(_is_same_program(*pair) for pair in pairs)

    def _at(self, values: Values) -> Observed[Any] | None:
        sizes = Sizes(values)
        return self._observe([tuple(sizes.shape(aval.shape)) for aval in self.avals], Recorder())

    def _observe(self, shapes: Sequence[Shape], recorder: Recorder) -> Observed[Any] | None:
        try:
            return observe(self.trace, shapes, recorder, with_rules=bool(self.first.rules))
        except Exception:
            return None


def _in_new_scope(shapes: Sequence[Shape]) -> list[Shape]:
    """The same shapes, with sizes that no cache has seen: neither JAX's, nor the user's."""
    old = next(filter(jax.export.is_symbolic_dim, jax.tree.leaves(shapes))).scope
    scope = jax.export.SymbolicScope([text for text, _, _ in explicit_constraints(old)])
    return [tuple(jax.export.symbolic_shape(str(tuple(shape)), scope=scope)) for shape in shapes]


def _is_settled(question: Question) -> bool:
    """Whether JAX's answer holds whenever no size is 0. It gives an inequality no other answer."""
    if not question.is_equality:
        return True
    with contextlib.suppress(jax.errors.InconclusiveDimensionOperation):
        return question.size >= 1 or question.size <= -1
    return False


def _is_same_program(one: core.Jaxpr, other: core.Jaxpr) -> bool:
    pairs = zip(constants(one), constants(other))
    return str(one) == str(other) and all(a is b or _bytes(a) == _bytes(b) for a, b in pairs)


def _bytes(array: Any) -> bytes:
    return np.asarray(jax.random.key_data(array) if is_key(array.dtype) else array).tobytes()


def _refusal(branch: Branch, values: Values | None) -> ShapeError:
    names = sorted(dimension_variables(branch.question.size))
    cause = f"branches on the open size {' and '.join(map(repr, names))}"
    if values:
        cause += f", and goes the other way at {_described(values, names)}"
    return refusal(branch.line, cause)


def _described(values: Values, names: Sequence[str]) -> str:
    return " and ".join(f"{name} = {values[name]}" for name in names)
