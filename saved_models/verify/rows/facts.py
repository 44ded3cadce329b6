"""What can be known of a value: it is the same for all rows, holds them apart, or may mix them."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

COMBINES = "combines, moves or selects the rows of a batch"
READS_SIZE = "depends on the size of the batch"
READS_POSITION = "depends on a row's position in the batch"
UNKNOWN = "is not known to keep the rows of a batch apart"


@dataclasses.dataclass(frozen=True)
class Shared:
    """Neither the value nor its shape depends on the batched inputs or on their number of rows."""


@dataclasses.dataclass(frozen=True)
class Rows:
    """Index `i` of `axis` holds what row `i // run % batch` would give if it were sent alone.

    `run` is 1 unless a reshape merged the batch with later axes. It is None if the value is the
    same all along the axis, which fits any run. No other axis has a size that depends on the batch.
    """

    axis: int
    run: Any = 1


@dataclasses.dataclass(frozen=True)
class Mixed:
    """Nothing is proved. A subclass knows more, for the few rules that look for it."""

    # A function, since finding a source line is slow and most of these reach no output.
    explain: Callable[[], str] = dataclasses.field(compare=False)


type Fact = Shared | Rows | Mixed

SHARED = Shared()


class Rules[R](dict[str, R]):
    """The rule for each op, by its name."""

    def add(self, *names: str) -> Callable[[R], R]:
        """A decorator that files a rule under these ops. One text may hold several names."""

        def register(rule: R) -> R:
            self.update(dict.fromkeys(" ".join(names).split(), rule))
            return rule

        return register


def short(source: str) -> str:
    """A reason is stored in the model, so it names a file without the author's folders."""
    return os.path.basename(source)


def first_mixed(facts: Iterable[Fact]) -> Mixed | None:
    """The fact of a result that is computed from these, if one of them is not proved."""
    return next((Mixed(fact.explain) for fact in facts if isinstance(fact, Mixed)), None)


def unless_mixed(fact: Fact, otherwise: Fact) -> Fact:
    """The fact of a result that is computed from one value: its problem, if it has one."""
    return first_mixed([fact]) or otherwise


def aligned(facts: Sequence[Rows]) -> Rows | None:
    """The one layout that all of these have."""
    runs = {fact.run for fact in facts} - {None}
    if len({fact.axis for fact in facts}) != 1 or len(runs) > 1:
        return None
    return Rows(facts[0].axis, runs.pop() if runs else None)


def moved(facts: Sequence[Fact], place: Callable[[int, int], int | None]) -> Rows | None:
    """The results' layout, if `place(operand, axis)` takes the rows of all operands to one axis."""
    results = []
    for operand, fact in enumerate(facts):
        if isinstance(fact, Rows):
            axis = place(operand, fact.axis)
            if axis is None:
                return None
            results.append(Rows(axis, fact.run))
    return aligned(results)


def either(facts: Sequence[Fact], otherwise: Mixed) -> Fact:
    """What holds for a value that may be any one of these."""
    if all(fact == facts[0] for fact in facts):
        return facts[0]
    rows = [fact for fact in facts if isinstance(fact, Rows)]
    if len(rows) == len(facts):
        return aligned(rows) or otherwise
    return first_mixed(facts) or otherwise


def settled(
    carry: Sequence[Fact], step: Callable[[Sequence[Fact]], Sequence[Fact]], otherwise: Mixed
) -> list[Fact]:
    """What holds for a loop's carry after any number of steps. Facts only weaken, so this ends."""
    while True:
        weaker = [either(pair, otherwise) for pair in zip(carry, step(carry), strict=True)]
        if weaker == list(carry):
            return weaker
        carry = weaker
