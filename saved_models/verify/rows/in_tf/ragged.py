"""Rows of different lengths, from the op that splits or parses them until they are dense again."""

import dataclasses

from ..facts import SHARED, Fact, Mixed, Rows, Rules
from .axes import ELEMENTWISE
from .step import BatchSize, Ragged, Rule, Step

RULES = Rules[Rule]()

_SPARSE = ("indices", "values", "shape")


def _parts(step: Step, *names: str) -> list[Fact]:
    source = object()  # not the op, which a function that is called twice runs on other rows
    return [
        Ragged(step.mixed("gives rows of different lengths").explain, source, name)
        for name in names
    ]


def _takes_vector_of_rows(step: Step) -> bool:
    is_vector = step.facts[0] == Rows(0) and step.rank() == 1
    return is_vector and all(fact == SHARED for fact in step.facts[1:])


@RULES.add("StringSplit StringSplitV2 UnicodeDecode")
def _split(step: Step) -> list[Fact] | None:
    parts = ("splits", "values") if step.op.type == "UnicodeDecode" else _SPARSE
    return _parts(step, *parts) if _takes_vector_of_rows(step) else None


@RULES.add("ParseExampleV2")
def _parse(step: Step) -> list[Fact] | None:
    op = step.op
    if not _takes_vector_of_rows(step):
        return None
    sparse = [_parts(step, *_SPARSE) for _ in op.get_attr("sparse_types")]
    ragged = [_parts(step, "values", "splits") for _ in op.get_attr("ragged_value_types")]
    facts = [fact for parts in zip(*sparse) for fact in parts]
    for shape in op.get_attr("dense_shapes"):
        is_fixed = not shape.unknown_rank and all(dim.size >= 0 for dim in shape.dim)
        facts.append(Rows(0) if is_fixed else step.mixed("pads to the longest row of the batch"))
    return [*facts, *(fact for parts in zip(*ragged) for fact in parts)]


@RULES.add(f"{ELEMENTWISE} LookupTableFindV2")
def _each_value(step: Step) -> Fact | None:
    varying = {fact for i, fact in enumerate(step.facts) if fact != SHARED or step.rank(i) != 0}
    if step.op.type == "LookupTableFindV2" and step.facts[0] == SHARED and step.rank(2) == 0:
        varying = set(step.facts[1:]) - {SHARED}
    if len(varying) != 1 or not isinstance(fact := varying.pop(), Ragged):
        return None
    is_same = step.op.type == "Cast" and step.op.outputs[0].dtype.name in ("int32", "int64")
    return fact if fact.part == "values" or is_same else None


@RULES.add("StridedSlice")
def _partition(step: Step) -> Fact | None:
    """`indices[:, 0]` names each value's row, and `shape[0]` counts the rows."""
    fact = step.facts[0]
    if not isinstance(fact, Ragged):
        return None
    names = ("begin", "end", "shrink_axis", "ellipsis", "new_axis")
    masks = [step.op.get_attr(f"{name}_mask") for name in names]
    index = (masks, step.constant(1), step.constant(3))
    if fact.part == "indices" and index == ([1, 1, 2, 0, 0], [0, 0], [1, 1]):
        return dataclasses.replace(fact, part="row_ids")
    if fact.part == "shape" and index == ([0, 0, 1, 0, 0], [0], [1]):
        return BatchSize(fact.explain)
    return None


@RULES.add("RaggedTensorToTensor")
def _to_dense(step: Step) -> Fact | None:
    target, values, default, *partition = step.facts
    if not isinstance(values, Ragged) or values.part != "values" or default != SHARED:
        return None
    part = lambda name: dataclasses.replace(values, part=name)
    partitions: dict[tuple[bytes, ...], list[Mixed]] = {
        (b"ROW_SPLITS",): [part("splits")],
        (b"FIRST_DIM_SIZE", b"VALUE_ROWIDS"): [BatchSize(values.explain), part("row_ids")],
    }
    if partition != partitions.get(tuple(step.op.get_attr("row_partition_types"))):
        return None
    sizes = step.constant(0)
    if not isinstance(sizes, list) or len(sizes) != 2 or sizes[1] is None or sizes[1] < 0:
        return step.mixed("pads to the longest row of the batch, unless it is given a width")
    return Rows(0) if sizes[0] == -1 or target == BatchSize(values.explain, 0) else None
