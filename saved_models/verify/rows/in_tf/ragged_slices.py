"""`ragged[:, :width]`, which TensorFlow spells as arithmetic on where each row starts and ends.

    row_ids -> lengths -> ends -> splits -> starts, ends -> min(starts + width, ends) -> positions

The positions of a row lie within that row, so the values at them are ragged rows again.
"""

import dataclasses

from ..facts import SHARED, Fact, Rules
from .step import BatchSize, Ragged, Rule, Step

RULES = Rules[Rule]()

_MASKS = ("begin", "end", "shrink_axis", "ellipsis", "new_axis")


def _becomes(step: Step, parts: dict[int, str], result: str) -> Ragged | None:
    """The part `result`, if these operands are those parts of the same rows."""
    first = step.facts[min(parts)]
    if not isinstance(first, Ragged):
        return None
    if any(step.facts[i] != dataclasses.replace(first, part=part) for i, part in parts.items()):
        return None
    return dataclasses.replace(first, part=result)


@RULES.add("Reshape")
def _flatten(step: Step) -> Fact | None:
    return _becomes(step, {0: "row_ids"}, "row_ids") if step.constant(1) == [-1] else None


@RULES.add("DenseBincount")
def _count(step: Step) -> Fact | None:
    counts = step.op.inputs[2].shape.num_elements() == 0 and not step.op.get_attr("binary_output")
    has_all_rows = isinstance(step.facts[1], BatchSize) and step.facts[1].index is None
    return _becomes(step, {0: "row_ids"}, "lengths") if counts and has_all_rows else None


@RULES.add("Cumsum")
def _accumulate(step: Step) -> Fact | None:
    is_plain = not (step.op.get_attr("exclusive") or step.op.get_attr("reverse"))
    return _becomes(step, {0: "lengths"}, "ends") if is_plain else None


@RULES.add("ConcatV2")
def _prepend_zero(step: Step) -> Fact | None:
    splits = _becomes(step, {1: "ends"}, "splits")
    return splits if splits and len(step.facts) == 3 and step.constant(0) == [0] else None


@RULES.add("StridedSlice")
def _bounds(step: Step) -> Fact | None:
    if not _becomes(step, {0: "splits"}, "splits") or step.constant(3) != [1]:
        return None
    masks = [step.op.get_attr(f"{name}_mask") for name in _MASKS]
    if masks == [1, 0, 0, 0, 0] and step.constant(2) == [-1]:
        return _becomes(step, {0: "splits"}, "starts")
    if masks == [0, 1, 0, 0, 0] and step.constant(1) == [1]:
        return _becomes(step, {0: "splits"}, "ends")
    return None


@RULES.add("AddV2")
def _advance(step: Step) -> Fact | None:
    is_width = step.facts[1] == SHARED and step.rank(1) == 0
    return _becomes(step, {0: "starts"}, "limits") if is_width else None


@RULES.add("Minimum")
def _clip(step: Step) -> Fact | None:
    return _becomes(step, {0: "limits", 1: "ends"}, "cut_ends")


@RULES.add("RaggedRange")
def _positions(step: Step) -> list[Fact] | None:
    rows = _becomes(step, {0: "starts", 1: "cut_ends"}, "splits")
    if rows is None or step.constant(2) != 1:
        return None
    cut = dataclasses.replace(rows, source=_Cut(rows.source))
    return [cut, dataclasses.replace(cut, part="positions")]


@RULES.add("GatherV2")
def _pick(step: Step) -> Fact | None:
    positions = step.facts[1]
    if not isinstance(positions, Ragged) or not isinstance(positions.source, _Cut):
        return None
    values = Ragged(positions.explain, positions.source.whole, "values")
    if step.facts[0] != values or step.constant(2) != 0 or step.op.get_attr("batch_dims"):
        return None
    return _becomes(step, {1: "positions"}, "values")


@dataclasses.dataclass(frozen=True, eq=False)
class _Cut:
    """The source of rows that were cut from those of `whole`."""

    whole: object
