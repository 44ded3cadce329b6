"""One eager call on a gradient tape, which gives derivatives of any order without a second call."""

import contextlib
from collections.abc import Callable, Sequence

import tensorflow as tf

from jax2tf._base.dtypes import is_differentiable
from jax2tf._base.types import Tensors
from jax2tf._compat.tensorflow.graphs import resumed

from ..transforms.tf_gradients import NoDerivativeError


def differentiable(tensors: Sequence[tf.Tensor]) -> Tensors:
    return [tensor for tensor in tensors if is_differentiable(tensor.dtype)]


class Tape:
    """`convention` turns the caller's cotangents into TensorFlow's, and back."""

    def __init__(
        self,
        fn: Callable[..., Tensors],
        inputs: Sequence[tf.Tensor],
        convention: Callable[[tf.Tensor], tf.Tensor] = lambda tensor: tensor,
    ) -> None:
        inputs = list(map(tf.identity, inputs))  # one tensor may be given for two arguments
        self.sources = differentiable(inputs)
        self._convention = convention
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as self._tape:
            self._tape.watch(self.sources)
            self.outputs = fn(*inputs)

    def derivative(self, order: int, cotangents: Sequence[tf.Tensor]) -> Tensors:
        """Order 0 is the outputs. Each further order is the vjp of the one before it.

        It takes the next of `cotangents`, one for each differentiable result of that order, and
        has a result for each differentiable input and for each cotangent of the orders before.
        """
        sources, results, remaining = self.sources, self.outputs, iter(cotangents)
        for level in range(1, order + 1):
            targets = differentiable(results)
            given = [tf.identity(next(remaining)) for _ in targets]
            with resumed(self._tape, given) if level < order else contextlib.nullcontext():
                results = self._pull(targets, sources, given, strict=level == 1)
            sources = [*sources, *given]
        return results

    def _pull(self, targets: Tensors, sources: Tensors, given: Tensors, *, strict: bool) -> Tensors:
        if not targets:
            return list(map(tf.zeros_like, sources))
        seeds = [tf.cast(self._convention(c), target.dtype) for c, target in zip(given, targets)]
        grads = self._tape.gradient(targets, sources, seeds)
        if strict and all(grad is None for grad in grads):
            raise NoDerivativeError(
                "Python code or a tf.py_function whose results leave TensorFlow's ops"
            )
        return [
            tf.zeros_like(source) if grad is None else self._convention(tf.convert_to_tensor(grad))
            for source, grad in zip(sources, grads)
        ]
