"""What all editors of a TFLite file's tables need."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from .flatbuffer import Model, schema

type Op = Any  # the schema's OperatorT
type Tensor = Any  # its TensorT

ABSENT = -1  # in the place of an optional operand


@functools.cache
def builtin_names() -> dict[int, str]:
    return {code: name for name, code in vars(schema().BuiltinOperator).items() if name.isupper()}


def indices(vector: Iterable[int] | None) -> list[int]:
    return [] if vector is None else list(map(int, vector))


def kept[T](items: Sequence[T], used: Iterable[int]) -> tuple[list[T], dict[int, int]]:
    """The used items, and the new index of each by its old one."""
    order = sorted(set(used) - {ABSENT})
    return [items[i] for i in order], {ABSENT: ABSENT} | {old: new for new, old in enumerate(order)}


def drop_unused_tensors(model: Model) -> None:
    for index, graph in enumerate(model.subgraphs):
        owners = [graph, *graph.operators]
        used = (tensor for owner in owners for tensor in (*owner.inputs, *owner.outputs))
        graph.tensors, numbers = kept(graph.tensors, used)
        for owner in owners:
            owner.inputs = [numbers[tensor] for tensor in owner.inputs]
            owner.outputs = [numbers[tensor] for tensor in owner.outputs]
        for signature in model.signatureDefs:
            if signature.subgraphIndex == index:
                for entry in (*(signature.inputs or ()), *(signature.outputs or ())):
                    entry.tensorIndex = numbers[entry.tensorIndex]
