"""f(x, g(w)) -> f(x, v), where w is frozen and v = g(w) is computed at export.

Only pure nodes of known shapes are computed, and only if their results take no more room.
"""

import collections
import dataclasses
from collections.abc import Hashable, Mapping

import numpy as np

from ...ir import Graph, Node, Value
from ...ir.evaluate import can_store, evaluate


@dataclasses.dataclass(eq=False)
class Weight:
    """An array that a saved model stores. Weights with equal keys hold equal values."""

    name: str
    value: np.ndarray
    key: Hashable = None

    def __post_init__(self) -> None:
        if self.key is None:
            self.key = self.name


def fold_weights(graph: Graph, frozen: Mapping[Value, Weight]) -> dict[Value, Weight]:
    """Removes the nodes that only read weights; returns the weights that the rest needs."""
    weights = dict(frozen)
    readers = collections.Counter([*graph.outputs, *(v for n in graph.nodes for v in n.reads())])

    def fold(graph: Graph) -> None:
        kept = []
        for node in graph.nodes:
            for body in node.bodies:
                fold(body)
            if not _is_foldable(node, weights, readers):
                kept.append(node)
                continue
            weights.update(zip(node.outputs, _fold_node(node, weights)))
            readers.subtract(node.inputs)
            for value in node.inputs:  # free each intermediate as soon as it is used up
                if not readers[value]:
                    weights.pop(value, None)
        graph.nodes = kept

    fold(graph)
    return {value: weight for value, weight in weights.items() if readers[value]}


def _is_foldable(node: Node, weights: Mapping[Value, Weight], readers: Mapping[Value, int]) -> bool:
    return (
        any(value in weights for value in node.inputs)
        and all(value in weights or value.constant is not None for value in node.inputs)
        and can_store(node)
        # A reshape is free at run time, so it isn't worth a second copy of a shared weight.
        and not (node.op == "reshape" and readers[node.inputs[0]] > 1 and node.inputs[0].ndim > 1)
    )


def _fold_node(node: Node, weights: Mapping[Value, Weight]) -> list[Weight]:
    operands = [weights.get(value) or _unnamed(np.asarray(value.constant)) for value in node.inputs]
    main = max((w for w in operands if w.name), key=lambda weight: weight.value.size)
    params = tuple((key, _hashable(value)) for key, value in sorted(node.params.items()))
    key = (node.op, params, tuple(weight.key for weight in operands))
    results = evaluate(node, [weight.value for weight in operands])
    return [Weight(main.name, result, (key, i)) for i, result in enumerate(results)]


def _unnamed(array: np.ndarray) -> Weight:
    return Weight("", array, key=(array.dtype.name, array.shape, array.tobytes()))


def _hashable(value: object) -> Hashable:
    return value if isinstance(value, Hashable) else repr(value)
