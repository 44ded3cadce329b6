"""`tf.map_fn` over the batch: a loop that reads row `i` of one list and writes that of another.

In one step, that step's row is as good as shared. Only a write at the same index lets it out.
"""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from jax2tf._base.graphs.walk import origin

from ..facts import READS_POSITION, SHARED, Fact, Mixed, Rows, Rules, unless_mixed
from .axes import has_fixed_rows
from .step import BatchSize, Rule, Step

RULES = Rules[Rule]()


@dataclasses.dataclass(frozen=True)
class _Position(Mixed):
    """The number of the row that `loop` is at."""

    loop: tf.Operation


@dataclasses.dataclass(frozen=True)
class _List(Mixed):
    """A list with an entry for each row. It is "blank", or it holds the "rows".

    Inside `loop`, the entry at its position is "due" and then "written".
    """

    state: str
    loop: tf.Operation | None = None


@RULES.add("TensorListFromTensor")
def _unstack(step: Step) -> Fact | None:
    return _List(step.mixed().explain, "rows") if list(step.facts) == [Rows(0), SHARED] else None


@RULES.add("TensorListReserve")
def _reserve(step: Step) -> Fact | None:
    is_batch = step.facts[0] == SHARED and _is_row_count(step.facts[1])
    return _List(step.mixed().explain, "blank") if is_batch else None


@RULES.add("TensorListGetItem")
def _read(step: Step) -> Fact | None:
    match step.facts:
        case [_List(state="rows"), _Position(), shape] if shape == SHARED:
            return SHARED
    return None


@RULES.add("TensorListSetItem")
def _write(step: Step) -> Fact | None:
    match step.facts:
        case [_List(state="due") as entries, _Position(loop=loop), item] if loop is entries.loop:
            if isinstance(item, Mixed):
                return Mixed(item.explain)
            return dataclasses.replace(entries, state="written") if item == SHARED else None
    return None


@RULES.add("TensorListStack")
def _stack(step: Step) -> Fact | None:
    match step.facts:
        case [_List(state="rows"), shape] if shape == SHARED:
            if has_fixed_rows(step.op.outputs[0]):
                return Rows(0)
            return step.mixed("stacks rows that may differ in shape; tf.ensure_shape can fix it")
    return None


def _is_row_count(fact: Fact) -> bool:
    return isinstance(fact, BatchSize) and fact.index is None


def facts_in_step(step: Step, condition: tf.Graph, body: tf.Graph) -> list[Fact] | None:
    """What holds at the start of each step, if the loop takes exactly one for each row."""
    carried = step.mixed("carries a value from one row to the next")
    facts: list[Fact] = []
    for index, (fact, before, after) in enumerate(zip(step.facts, body.inputs, body.outputs)):
        if origin(after) is before:
            facts.append(fact)
        elif _is_successor(origin(after), before) and step.constant(index) == 0:
            facts.append(_Position(step.mixed(READS_POSITION).explain, step.op))
        elif isinstance(fact, _List) and fact.state == "blank":
            facts.append(_List(carried.explain, "due", step.op))
        else:
            facts.append(carried)
    arguments = {tensor.ref(): fact for tensor, fact in zip(condition.inputs, facts)}

    def is_below_batch_size(tensor: tf.Tensor) -> bool:
        op = origin(tensor).op
        if op.type == "LogicalAnd":
            return all(map(is_below_batch_size, op.inputs))
        if op.type != "Less":
            return False
        position, limit = (arguments.get(origin(x).ref(), SHARED) for x in op.inputs)
        return position == _Position(carried.explain, step.op) and _is_row_count(limit)

    return facts if is_below_batch_size(condition.outputs[0]) else None


def facts_after(step: Step, results: Sequence[Fact]) -> list[Fact]:
    """The loop's results, from those of one step."""
    explain = step.mixed().explain
    written, rows = _List(explain, "written", step.op), _List(explain, "rows")
    return [rows if fact == written else unless_mixed(fact, Mixed(explain)) for fact in results]


def _is_successor(after: tf.Tensor, before: tf.Tensor) -> bool:
    op = after.op
    if op.type != "AddV2" or before.dtype not in (tf.int32, tf.int64) or before.shape.rank != 0:
        return False
    increment = tf.get_static_value(op.inputs[1])
    return origin(op.inputs[0]) is before and increment is not None and increment.tolist() == 1
