"""Watching what Python code does with open sizes while it is traced."""

import collections
import contextlib
import dataclasses
import dis
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax
from jax.extend import core

from ..._base.dtypes import is_differentiable
from ..._base.errors import ShapeError
from ..._base.jaxprs import CUSTOM_RULES, argument_specs, equations
from ..._base.types import Shape
from ..._compat.jax.searching import searching_open_tables
from ..._compat.jax.tracing import Question, observing_sizes
from ..tracing import TracedFunction
from .search import holds

type Trace[T: TracedFunction] = Callable[[Sequence[Shape]], T]
type Values = dict[str, int]

_LIBRARIES = sysconfig.get_path("purelib")
_GO_BETWEENS = {*sys.stdlib_module_names, "numpy"} - {"__main__"}
_LOOKUP_METHODS = ("get", "pop", "setdefault", "__contains__", "__getitem__")
# One that `sys.monitoring` reserves for no kind of tool.
_MONITORING_ID = 4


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
        self.failed_lines: set[str] = set()  # the user's, where an exception passed
        self._wanted = collections.deque[tuple[Any, int]](maxlen=3)

    @property
    def last_wanted(self) -> list[Question]:
        """The last few numbers that JAX compared a size with, as equalities."""
        return [Question(size - number, True) for size, number in self._wanted]

    def wanted(self, size: Any, number: int) -> None:
        if number > 1:  # every broadcast compares with 1
            self._wanted.append((size, number))

    def hashed(self, size: Any, frame: FrameType) -> None:
        """`length in {1, 2}` compares nothing, since the hashes differ."""
        if _is_users(frame) and _looks_up(frame.f_code, frame.f_lasti):
            raise refusal(_line(frame), f"looks for the open size '{size}' in a set or a dict")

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


class Observed[T: TracedFunction](NamedTuple):
    traced: T
    rules: list[core.Jaxpr | None]  # the custom derivatives; None for one that fails
    recorder: Recorder


def observe[T: TracedFunction](
    trace: Trace[T], shapes: Sequence[Shape], recorder: Recorder, *, with_rules: bool
) -> Observed[T]:
    """Traces a function and, `with_rules`, the code that only its derivative would run."""
    with searching_open_tables(), observing_sizes(recorder), _noting_exceptions(recorder):
        traced = trace(shapes)
        calls = [eqn for eqn in equations(traced.jaxpr) if eqn.primitive.name in CUSTOM_RULES]
        rules = [_derivative(eqn, recorder) for eqn in calls if with_rules]
    return Observed(traced, rules, recorder)


def refusal(line: str, cause: str) -> ShapeError:
    return ShapeError(
        f"the Python code at {line} {cause}, but a graph takes one path for all sizes. Compare "
        "jnp.asarray(size) in jnp.where or lax.cond, fix the size in the tf.TensorSpec, or rule "
        'out the other sizes in polymorphic_constraints, as with "length >= 2".'
    )


def blamed_line(stack: Sequence[tuple[FrameType, int]]) -> str | None:
    """The user's innermost line in a traceback; failing that, a library's."""
    outside = [entry for entry in stack if not _is_tool(entry[0])]
    chosen = [entry for entry in outside if _is_users(entry[0])] or outside
    return f"{chosen[-1][0].f_code.co_filename}:{chosen[-1][1]}" if chosen else None


def _derivative(eqn: core.JaxprEqn, recorder: Recorder) -> core.Jaxpr | None:
    avals: list[Any] = [var.aval for var in eqn.invars]
    # The leading operands are what the function closes over, for which it has no rule.
    varied = [
        index
        for index, aval in enumerate(avals)
        if index >= eqn.params["num_consts"] and is_differentiable(aval.dtype)
    ]

    def backward(args: list[jax.Array]) -> Any:
        def call(values: dict[int, jax.Array]) -> list[jax.Array]:
            operands = [values.get(index, arg) for index, arg in enumerate(args)]
            results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
            return [result for result in results if is_differentiable(result.dtype)]

        results, pullback = jax.vjp(call, {index: args[index] for index in varied})
        return pullback(results)

    before = set(recorder.failed_lines)
    try:
        with eqn.ctx.manager:
            return jax.make_jaxpr(backward)(argument_specs(avals))
    except Exception:  # whoever asks for the gradient gets this error
        recorder.failed_lines = before
        return None


@contextlib.contextmanager
def _noting_exceptions(recorder: Recorder) -> Iterator[None]:
    """`observing_sizes` lets only one thread at a time in here."""
    monitoring, thread = sys.monitoring, threading.get_ident()
    if monitoring.get_tool(_MONITORING_ID):  # an enclosing trace sees these exceptions too
        yield
        return

    def note(code: CodeType, offset: int, error: BaseException) -> None:
        frame = sys._getframe(1)
        is_failure = isinstance(error, Exception) and not isinstance(error, StopIteration)
        if is_failure and threading.get_ident() == thread and _is_users(frame):
            recorder.failed_lines.add(_line(frame))

    monitoring.use_tool_id(_MONITORING_ID, "jax2tf")
    try:
        monitoring.register_callback(_MONITORING_ID, monitoring.events.RAISE, note)
        monitoring.set_events(_MONITORING_ID, monitoring.events.RAISE)
        yield
    finally:
        monitoring.free_tool_id(_MONITORING_ID)


def _looks_up(code: CodeType, offset: int) -> bool:
    """Whether the instruction there is `key in table`, `table[key]` or like `table.get(key)`."""
    *earlier, current = (step for step in dis.get_instructions(code) if step.offset <= offset)
    if current.opname != "CALL":
        return current.opname in ("CONTAINS_OP", "BINARY_OP")
    # A call's text begins with what it calls.
    parts = [s for s in earlier if _start(s) == _start(current) and s.opname != "PUSH_NULL"]
    return bool(parts) and parts[-1].opname == "LOAD_ATTR" and parts[-1].argval in _LOOKUP_METHODS


def _start(step: dis.Instruction) -> tuple[int | None, int | None] | None:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _is_users(frame: FrameType) -> bool:
    return not _is_tool(frame) and not frame.f_code.co_filename.startswith(_LIBRARIES)


def _is_tool(frame: FrameType) -> bool:
    return _package(frame) in _GO_BETWEENS or _package(frame) in ("jax", "jax2tf")


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _line(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
