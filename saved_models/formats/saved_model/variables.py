"""The variables that hold a saved model's weights."""

import collections
from collections.abc import Collection, Hashable, Iterable, Sequence

import numpy as np
import tensorflow as tf

from jax2tf.primitives.program import Weight

from ...capture.signature import unique_names

_HALVED_TYPES = ("float32", "bfloat16")
_ALIGNMENT = 64  # bytes; TensorFlow unstacks arrays of such sizes without a copy


class Variables:
    """Empties `weights` into variables one at a time, so that a folded one is never held twice.

    With `stack`, two halves of an array share a variable: each variable slows calls and loading.
    """

    def __init__(
        self, weights: dict[Hashable, Weight], trainable: Collection[Hashable], stack: bool
    ) -> None:
        pairs = _pairs(weights.values()) if stack else {}
        self._groups = {key: pairs.get(key, (key,)) for key in weights}
        groups = list(dict.fromkeys(self._groups.values()))
        names = unique_names([weights[group[0]].name for group in groups])
        self.by_keys: dict[tuple[Hashable, ...], tf.Variable] = {}
        with tf.device("CPU"):
            for group, name in zip(groups, names):
                arrays = [weights.pop(key).value for key in group]
                value = np.stack(arrays) if len(group) > 1 else arrays[0]
                self.by_keys[group] = tf.Variable(value, group[0] in trainable, name=name)

    def add(self, weight: Weight) -> None:
        """Stores one more frozen weight, unless it is there already."""
        if weight.key in self._groups:
            return
        taken = [variable.name.removesuffix(":0") for variable in self.by_keys.values()]
        name = unique_names([*taken, weight.name])[-1]
        self._groups[weight.key] = group = (weight.key,)
        with tf.init_scope(), tf.device("CPU"):
            self.by_keys[group] = tf.Variable(weight.value, trainable=False, name=name)

    def read(self, keys: Sequence[Hashable]) -> list[tf.Tensor]:
        tensors: dict[Hashable, tf.Tensor] = {}
        for group in dict.fromkeys(self._groups[key] for key in keys):
            value = self.by_keys[group].value()  # `read_value` would add an Identity
            tensors.update(zip(group, tf.unstack(value) if len(group) > 1 else [value]))
        return [tensors[key] for key in keys]

    def write(self, key: Hashable, value: tf.Tensor) -> None:
        self.by_keys[(key,)].assign(value, read_value=False)


def _pairs(weights: Iterable[Weight]) -> dict[Hashable, tuple[Hashable, ...]]:
    """For each half, its key and its twin's."""
    alike = collections.defaultdict(list)
    for weight in weights:
        array = weight.value
        if weight.whole and array.dtype.name in _HALVED_TYPES and array.nbytes % _ALIGNMENT == 0:
            alike[weight.whole, array.shape, array.dtype].append(weight.key)
    return {key: tuple(keys) for keys in alike.values() if len(keys) == 2 for key in keys}
