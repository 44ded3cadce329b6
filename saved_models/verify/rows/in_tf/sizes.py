"""Following the batch size through TensorFlow's shape arithmetic, to the ops that take a shape."""

import dataclasses

import tensorflow as tf

from ..facts import READS_SIZE, SHARED, Fact, Rows, Rules
from .step import BatchSize, Rule, Step

RULES = Rules[Rule]()


def _index(fact: Fact) -> int | None:
    """The place of the batch size in a shape."""
    return fact.index if isinstance(fact, BatchSize) else None


@RULES.add("Shape")
def _shape(step: Step) -> Fact | None:
    rows = step.facts[0]
    if isinstance(rows, Rows) and rows.run == 1:
        return BatchSize(step.mixed(READS_SIZE).explain, rows.axis)
    return None


@RULES.add("Size")
def _size(step: Step) -> Fact | None:
    if step.facts[0] == Rows(0) and step.rank() == 1:
        return BatchSize(step.mixed(READS_SIZE).explain)
    return step.mixed(READS_SIZE) if isinstance(step.facts[0], Rows) else None


@RULES.add("Rank")
def _rank(step: Step) -> Fact | None:
    return SHARED if isinstance(step.facts[0], Rows) else None


@RULES.add("Cast")
def _cast(step: Step) -> Fact | None:
    is_exact = step.op.outputs[0].dtype in (tf.int32, tf.int64)
    return step.facts[0] if is_exact and isinstance(step.facts[0], BatchSize) else None


@RULES.add("Mul")
def _times_one(step: Step) -> Fact | None:
    for size, other in ((0, 1), (1, 0)):
        is_one = step.facts[other] == SHARED and step.constant(other) == 1
        if is_one and isinstance(step.facts[size], BatchSize):
            return step.facts[size]
    return None


@RULES.add("Minimum")
def _absorbed(step: Step) -> Fact | None:
    """`min(n, max(n, anything))` is `n`."""
    size, bound = step.op.inputs
    is_absorbed = bound.op.type == "Maximum" and bound.op.inputs[0] is size
    is_size = isinstance(step.facts[0], BatchSize) and step.op.outputs[0].shape.rank == 0
    return step.facts[0] if is_absorbed and is_size else None


@RULES.add("StridedSlice")
def _entries(step: Step) -> Fact | None:
    sizes, op = step.facts[0], step.op
    if not isinstance(sizes, BatchSize) or sizes.index is None:
        return None
    bounds, length = [step.constant(i) for i in (1, 2, 3)], op.inputs[0].shape.num_elements()
    if length is None or op.get_attr("ellipsis_mask") or op.get_attr("new_axis_mask"):
        return None
    if any(bound in (None, [None]) for bound in bounds):
        return None
    (begin,), (end,), (stride,) = bounds
    if op.get_attr("shrink_axis_mask"):
        return dataclasses.replace(sizes, index=None) if begin % length == sizes.index else SHARED
    begin = None if op.get_attr("begin_mask") else begin
    end = None if op.get_attr("end_mask") else end
    kept = range(length)[begin:end:stride]
    if sizes.index not in kept:
        return SHARED
    return dataclasses.replace(sizes, index=kept.index(sizes.index))


@RULES.add("Unpack")
def _unstack(step: Step) -> list[Fact] | None:
    sizes = step.facts[0]
    if not isinstance(sizes, BatchSize):
        return None
    size = dataclasses.replace(sizes, index=None)
    return [size if i == sizes.index else SHARED for i in range(len(step.op.outputs))]


@RULES.add("GatherV2")
def _pick(step: Step) -> Fact | None:
    sizes, picked = step.facts[0], step.axes(1, 0)
    if not isinstance(sizes, BatchSize) or picked is None or step.rank(1) != 1:
        return None
    if sizes.index not in picked:
        return SHARED
    is_once = picked.count(sizes.index) == 1
    return dataclasses.replace(sizes, index=picked.index(sizes.index)) if is_once else None


@RULES.add("Slice")
def _crop(step: Step) -> Fact | None:
    rows, axis = step.facts[0], _index(step.facts[2])
    # No other start leaves room for all rows.
    return rows if axis is not None and rows == Rows(axis) and step.facts[1] == SHARED else None


@RULES.add("Pack ConcatV2")
def _join(step: Step) -> Fact | None:
    found = [(i, fact) for i, fact in enumerate(step.facts) if fact != SHARED]
    position, sizes = found[0]
    if len(found) > 1 or not isinstance(sizes, BatchSize) or step.op.outputs[0].shape.rank != 1:
        return None
    if step.op.type == "Pack":
        return dataclasses.replace(sizes, index=position)
    lengths = [tensor.shape.num_elements() for tensor in step.op.inputs[:position]]
    if None in lengths or sizes.index is None:
        return None
    return dataclasses.replace(sizes, index=sum(lengths) + sizes.index)


@RULES.add("Fill")
def _fill(step: Step) -> Fact | None:
    axis = _index(step.facts[0])
    return Rows(axis) if axis is not None and step.facts[1] == SHARED else None


@RULES.add("BroadcastTo Tile")
def _spread(step: Step) -> Fact | None:
    fact, axis = step.facts[0], _index(step.facts[1])
    shape, rank = step.op.inputs[0].shape, step.op.outputs[0].shape.rank
    if axis is None or shape.rank is None or rank is None:
        return None
    own = axis - (rank - shape.rank)
    if fact == SHARED:
        return Rows(axis) if own < 0 or shape[own] == 1 else None
    return Rows(axis) if step.op.type == "BroadcastTo" and fact == Rows(own) else None


@RULES.add("Reshape")
def _reshape(step: Step) -> Fact | None:
    """Rows stay apart if as much precedes their axis as before, and each fills whole entries."""
    rows, target = step.facts
    before, after = step.op.inputs[0].shape, step.op.outputs[0].shape
    if isinstance(rows, BatchSize) and before.rank == after.rank == 0:
        return rows
    if not isinstance(rows, Rows):
        return None
    axis, run = _index(target), 1
    if axis is None:
        # The one size that is left open follows from the others, however it was computed.
        sizes = [None if size == -1 else size for size in step.constant(1) or []]
        if sizes.count(None) != 1 or (target == SHARED and None in step.constant(1)):
            return None
        axis, after = sizes.index(None), tf.TensorShape(sizes)
        row, entry = before[rows.axis + 1 :].num_elements(), after[axis + 1 :].num_elements()
        if not row or not entry or rows.run * row % entry:
            return None
        run = rows.run * row // entry
    if axis == rows.axis == 0:
        return Rows(0, run)
    leading = before[: rows.axis].num_elements()
    return Rows(axis, run) if leading and leading == after[:axis].num_elements() else None
