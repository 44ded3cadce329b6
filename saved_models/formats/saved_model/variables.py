"""The variables that hold a saved model's weights."""

from collections.abc import Collection, Hashable, Sequence

import tensorflow as tf

from jax2tf.primitives.program import Weight

from ...capture.signature import unique_names


class Variables:
    """Empties `weights` into variables one at a time, so that a folded one is never held twice."""

    def __init__(self, weights: dict[Hashable, Weight], trainable: Collection[Hashable]) -> None:
        names = unique_names([weight.name for weight in weights.values()])
        self.by_key: dict[Hashable, tf.Variable] = {}
        with tf.device("CPU"):
            for key, name in zip(list(weights), names):
                self.by_key[key] = tf.Variable(weights.pop(key).value, key in trainable, name=name)

    def add(self, weight: Weight) -> None:
        """Stores one more frozen weight, unless it is there already."""
        if weight.key in self.by_key:
            return
        taken = [variable.name.removesuffix(":0") for variable in self.by_key.values()]
        name = unique_names([*taken, weight.name])[-1]
        with tf.init_scope(), tf.device("CPU"):
            self.by_key[weight.key] = tf.Variable(weight.value, trainable=False, name=name)

    def read(self, keys: Sequence[Hashable]) -> list[tf.Tensor]:
        return [self.by_key[key].value() for key in keys]  # `read_value` would add an Identity

    def write(self, key: Hashable, value: tf.Tensor) -> None:
        self.by_key[key].assign(value, read_value=False)
