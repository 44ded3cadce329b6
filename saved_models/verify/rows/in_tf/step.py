"""Facts that only TensorFlow's tensors have, and an op together with what is known of it."""

import dataclasses
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from ..facts import COMBINES, Fact, Mixed, short
from .constants import known_entries

_NOT_THE_USERS = (sysconfig.get_path("purelib"), str(Path(__file__).parents[3]), "<frozen")


@dataclasses.dataclass(frozen=True)
class BatchSize(Mixed):
    """The number of rows or, with `index`, a vector that has it there and is otherwise shared."""

    index: int | None = None


@dataclasses.dataclass(frozen=True)
class Ragged(Mixed):
    """One part of the ragged or sparse rows that have one `source`, such as their "values"."""

    source: object
    part: str


@dataclasses.dataclass(frozen=True)
class Step:
    """An op, the facts of its operands, and the name that the user knows its graph by."""

    op: tf.Operation
    facts: Sequence[Fact]
    role: str

    def mixed(self, problem: str = COMBINES) -> Mixed:
        return Mixed(lambda: f"{self.op.type} in {self.role}{_source_line(self.op)} {problem}")

    def rank(self, operand: int = 0) -> int | None:
        return self.op.inputs[operand].shape.rank

    def constant(self, operand: int) -> Any:
        """The operand as nested lists, with None for what is not known before it runs."""
        value = known_entries(self.op.inputs[operand])
        return None if value is None else value.tolist()

    def axes(self, operand: int, rank: int | None) -> list[int] | None:
        """An operand that names axes, counted from the front."""
        value = self.constant(operand)
        axes = value if isinstance(value, list) else [value]
        if None in axes or (not rank and any(axis < 0 for axis in axes)):
            return None
        return [axis + rank if axis < 0 else axis for axis in axes]


# The fact of all of an op's results, or one for each; None if the rule proves nothing.
type Rule = Callable[[Step], Fact | list[Fact] | None]


def _source_line(op: tf.Operation) -> str:
    for frame in reversed(list(op.traceback or ())):
        name = frame.filename
        if not name.startswith(_NOT_THE_USERS) and "__autograph_generated" not in name:
            return f" at {short(name)}:{frame.lineno}"
    return ""
