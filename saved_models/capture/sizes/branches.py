"""Finding Python branches on an open size, which a trace takes one way for every size.

JAX answers `length == 1` with False and `length > 0` with True, whatever the length will be. So the
function is traced again with the answers that other sizes would give. If that changes the program,
it is refused.
"""

import contextlib
import dataclasses
import dis
import functools
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import jax
import numpy as np

from jax2tf._base.errors import ShapeError
from jax2tf._base.jaxprs import constants
from jax2tf._base.shapes import whole_size_variables
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import Shape
from jax2tf._compat.jax.jaxprs import dimension_variables
from jax2tf._compat.jax.tracing import Question, forget_traces, observing_sizes

from ..parameters import as_stored
from ..traced_model import TracedModel
from .search import SizeSearch, holds

type Trace = Callable[[Sequence[Shape]], TracedModel]
type Values = dict[str, int]

_LIBRARIES = sysconfig.get_path("purelib")
_GO_BETWEENS = {*sys.stdlib_module_names, "numpy"} - {"__main__"}
# Where to look for sizes at which a question has the other answer: a first axis, and the others.
_STARTS = ((3, 8), (1, 1), (64, 64))
_MAX_TRACES = 32


@dataclasses.dataclass(frozen=True)
class Branch:
    """A question as one line of Python asked it, and JAX's answer."""

    text: str
    line: str
    question: Question = dataclasses.field(compare=False)
    answer: bool = dataclasses.field(compare=False)

    def is_reversed_at(self, values: Values) -> bool:
        with contextlib.suppress(ZeroDivisionError):
            return holds(self.question, values) != self.answer
        return False


class Recorder:
    """Notes the branches of one trace, and sends those that `reverses` picks the other way."""

    def __init__(self, reverses: Callable[[Branch], bool] = lambda branch: False) -> None:
        self._reverses = reverses
        self.branches: dict[Branch, None] = {}
        self.last_unequal: tuple[Any, ...] = ()

    def hashed(self, size: Any, frame: FrameType) -> None:
        """`length in {1, 2}` compares nothing, since the hashes differ."""
        code = frame.f_code
        is_library = _package(frame) in _GO_BETWEENS or code.co_filename.startswith(_LIBRARIES)
        if not is_library and dis.opname[code.co_code[frame.f_lasti]] == "CONTAINS_OP":
            raise _error(_line(frame), f"looks for the open size '{size}' in a set or a dict")

    def compared(self, question: Question, answer: bool, frame: FrameType) -> bool:
        size, is_equality = question
        while frame.f_back and _package(frame) in _GO_BETWEENS:
            frame = frame.f_back
        if not jax.export.is_symbolic_dim(size) or _package(frame) in ("jax", "jax2tf"):
            return answer
        text = f"{min(str(size), str(-size))} == 0" if is_equality else f"{size} >= 0"
        branch = Branch(text, _line(frame), question, answer)
        self.branches[branch] = None
        return answer != self._reverses(branch)


@dataclasses.dataclass
class BranchCheck:
    """Explores the other paths through the function that `trace` gave `traced` for."""

    traced: TracedModel
    trace: Trace
    avals: Sequence[Any]
    search: SizeSearch

    def run(self, branches: Sequence[Branch]) -> None:
        """Raises unless every path that some sizes take gives the same program, or an error."""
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
                if self._runs_at(values):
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
        forget_traces()
        try:
            with observing_sizes(recorder):
                other = self.trace([aval.shape for aval in self.avals])
        except Exception:
            return False
        finally:
            forget_traces()
        return _is_same_program(self.traced, other)

    def _runs_at(self, values: Values) -> bool:
        try:
            self.trace([tuple(Sizes(values).shape(aval.shape)) for aval in self.avals])
        except Exception:
            return False
        return True


def _is_settled(question: Question) -> bool:
    """Whether JAX's answer holds whenever no size is 0. It gives an inequality no other answer."""
    if not question.is_equality:
        return True
    with contextlib.suppress(jax.errors.InconclusiveDimensionOperation):
        return question.size >= 1 or question.size <= -1
    return False


def _is_same_program(one: TracedModel, other: TracedModel) -> bool:
    def arrays(traced: TracedModel) -> list[np.ndarray]:
        return [np.asarray(as_stored(constant)) for constant in constants(traced.jaxpr)]

    return (
        (one.out_tree, one.written) == (other.out_tree, other.written)
        and str(one.jaxpr) == str(other.jaxpr)
        and all(a.tobytes() == b.tobytes() for a, b in zip(arrays(one), arrays(other)))
    )


def _refusal(branch: Branch, values: Values | None) -> ShapeError:
    names = sorted(dimension_variables(branch.question.size))
    cause = f"branches on the open size {' and '.join(map(repr, names))}"
    if values:
        where = " and ".join(f"{name} = {values[name]}" for name in names)
        cause += f", and goes the other way at {where}"
    return _error(branch.line, cause)


def _error(line: str, cause: str) -> ShapeError:
    return ShapeError(
        f"the Python code at {line} {cause}, but a saved model takes one path for all sizes. "
        "Compare jnp.asarray(size) in jnp.where or lax.cond, fix the size in inputs, or rule out "
        'the other sizes in polymorphic_constraints, as with "length >= 2".'
    )


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _line(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
