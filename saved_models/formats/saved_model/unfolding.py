"""The author's weights, recovered from the folded ones that a model stores.

JAX's gradient is a program over the author's weights. Undoing the folds at the start of it spares
the model a second copy of them.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from jax2tf._base.dtypes import is_differentiable, to_tf
from jax2tf.primitives.ir.evaluate import evaluate
from jax2tf.primitives.ir.graph import Node, Value
from jax2tf.primitives.passes.weights.int8 import QUANTIZE, dequantized

# Makes a tensor from the stored weights, which it gets by key.
type Recipe = Callable[[Mapping[Hashable, tf.Tensor]], tf.Tensor]
type Inverse = Callable[[tf.Tensor], tf.Tensor]

# Arrays up to this size, such as the vectors of a batch norm, are constants of the gradient.
SMALL = 4096
_INVERSES = {"add": tf.subtract, "sub": tf.add, "mul": tf.divide, "div": tf.multiply}
_SAFE_FACTORS = 1e-12, 1e12  # no weight that matters leaves float32's range


class Unfolding:
    """`stored` has the key of each folded value, and `originals` the author's arrays by key.

    With `forward_only`, a weight matters only through what the forward pass makes of it, so a
    part that is multiplied by zero may be lost.
    """

    def __init__(
        self,
        stored: Mapping[Value, Hashable],
        originals: Mapping[Hashable, np.ndarray],
        forward_only: bool,
    ) -> None:
        self._stored, self._originals, self._forward_only = stored, originals, forward_only
        self._keys: dict[Value, Hashable] = {}
        self._readers: dict[Value, dict[Node, None]] = collections.defaultdict(dict)
        for value, key in stored.items():
            self._trace_back(value, key)
        self._values = {key: value for value, key in self._keys.items()}

    def recipe(self, key: Hashable) -> Recipe | None:
        """How to make one of the author's weights. None if it is large, and lost in folding."""
        if key in self._values and (recipe := self._recover(self._values[key], is_alone=True)):
            return recipe
        array = self._originals[key]
        return (lambda _: tf.constant(array)) if array.size <= SMALL else None

    def _trace_back(self, value: Value, key: Any) -> None:
        if value in self._keys:
            return
        self._keys[value] = key
        if value.node:
            (_, _, operand_keys), _ = key
            for operand, operand_key in zip(value.node.inputs, operand_keys, strict=True):
                self._readers[operand][value.node] = None
                self._trace_back(operand, operand_key)

    def _recover(self, value: Value, is_alone: bool) -> Recipe | None:
        """`is_alone` says that the author's weight is used through this value only."""
        if value in self._stored:
            key = self._stored[value]
            return lambda stored: stored[key]
        readers = list(self._readers[value])
        if joined := self._join(value, readers):
            return joined
        for node in readers:
            if node.op == QUANTIZE:
                keys = [self._stored[part] for part in node.outputs]
                return functools.partial(_from_int8, keys, value.shape)
            alone = is_alone and len(readers) == 1
            if (undo := self._inverse(node, value, alone)) and (
                folded := self._recover(node.output, alone)
            ):
                return lambda stored: undo(folded(stored))
        return None

    def _join(self, value: Value, readers: Sequence[Node]) -> Recipe | None:
        """The value from parts that follow each other along one axis."""
        for axis, length in enumerate(value.shape):
            parts = dict(part for node in readers for part in _parts(node, axis))
            recipes, end = [], 0
            while end in parts and (recipe := self._recover(parts[end], is_alone=False)):
                recipes.append(recipe)
                end += parts.pop(end).shape[axis]
            if recipes and end == length:
                return lambda stored: tf.concat([recipe(stored) for recipe in recipes], axis)
        return None

    def _inverse(self, node: Node, value: Value, is_alone: bool) -> Inverse | None:
        params = node.params
        if node.op == "transpose":
            return functools.partial(tf.transpose, perm=np.argsort(params["permutation"]))
        if _only_reshapes(node):
            return functools.partial(tf.reshape, shape=value.shape)
        if node.op == "rev":
            return functools.partial(tf.reverse, axis=params["dimensions"])
        if node.op == "concatenate":
            axis, starts = params["dimension"], [0] * value.ndim
            starts[axis] = sum(v.shape[axis] for v in node.inputs[: node.inputs.index(value)])
            return functools.partial(tf.slice, begin=starts, size=value.shape)
        if not (is_differentiable(value.dtype) and is_differentiable(node.output.dtype)):
            return None
        if node.op == "convert_element_type" and node.output.dtype == "bfloat16":
            return functools.partial(tf.cast, dtype=to_tf(value.dtype))
        if node.op in _INVERSES and value.known_size > SMALL and node.output.shape == value.shape:
            return self._arithmetic_inverse(node, value, is_alone)
        return None

    def _arithmetic_inverse(self, node: Node, value: Value, is_alone: bool) -> Inverse | None:
        first, other = node.inputs
        if node.op in ("add", "mul") and other is value:
            first, other = other, first
        if first is not value or other.known_size > SMALL or value.dtype != "float32":
            return None
        operand = self._evaluate(other)
        if node.op == "mul" and is_alone and self._forward_only:
            operand = np.where(operand == 0, np.float32(1), operand)
        low, high = _SAFE_FACTORS if node.op in ("mul", "div") else (0, 1)
        if not np.all((low <= abs(operand)) & (abs(operand) <= high)):
            return None
        return lambda folded: _INVERSES[node.op](folded, operand)

    def _evaluate(self, value: Value) -> np.ndarray:
        if value.constant is not None:
            return value.constant
        if value.node is None:
            return self._originals[self._keys[value]]
        results = evaluate(value.node, [self._evaluate(operand) for operand in value.node.inputs])
        return results[value.node.outputs.index(value)]


def _from_int8(
    keys: Sequence[Hashable], shape: Sequence[int], stored: Mapping[Hashable, tf.Tensor]
) -> tf.Tensor:
    return tf.reshape(dequantized(*(tf.cast(stored[key], tf.float32) for key in keys)), shape)


def _only_reshapes(node: Node) -> bool:
    if node.op == "broadcast_in_dim":
        axes = list(node.params["broadcast_dimensions"])
        return axes == sorted(axes) and node.output.known_size == node.inputs[0].known_size
    return node.op == "reshape" and node.params["dimensions"] is None


def _parts(node: Node, axis: int) -> list[tuple[int, Value]]:
    """The node's results that are whole but for a range of that axis, each with its start."""
    if node.op == "split" and node.params["axis"] == axis:
        starts = np.cumsum([0, *node.params["sizes"]]).tolist()
        return list(zip(starts, node.outputs))
    if node.op != "slice" or set(node.params["strides"] or ()) - {1}:
        return []
    sizes = enumerate(zip(node.inputs[0].shape, node.output.shape))
    if any(before != after for other, (before, after) in sizes if other != axis):
        return []
    return [(node.params["start_indices"][axis], node.output)]
