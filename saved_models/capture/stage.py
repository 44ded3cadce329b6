"""A TensorFlow step before or after the JAX program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import tensorflow as tf

from jax2tf._base.errors import ConversionError
from jax2tf._base.graphs.effects import Summary
from jax2tf._base.types import Tensors

from ..store.folder import PYTHON_OPS
from .object_graph import Reach


class Stage:
    """`preprocess` or `postprocess`, as one graph from flat tensors to flat tensors."""

    def __init__(self, role: str, fn: Callable[..., Any], tree: Any, specs: Sequence[Any]) -> None:
        self.role = role
        convert = tf.autograph.experimental.do_not_convert

        @convert
        def unflatten(tensors: Sequence[tf.Tensor]) -> Any:
            return tree.unflatten(tensors)

        @convert
        def flatten(result: Any) -> Tensors:
            self.result = jax.tree.map(self._spec, result)
            return list(map(tf.convert_to_tensor, jax.tree.leaves(result)))

        # AutoGraph is left on, as it is for any TensorFlow function, for the user's code alone.
        function = tf.function(lambda *tensors: flatten(fn(*unflatten(tensors))))
        self.graph = function.get_concrete_function(
            *(tf.TensorSpec(s.shape, s.dtype) for s in specs)
        )
        self.assets = [
            asset
            for _, asset in Reach((fn,), lambda x: isinstance(x, tf.saved_model.Asset)).targets
        ]
        self.summary = Summary.of(self.graph)
        if self.summary.op_types & PYTHON_OPS:
            raise ConversionError(
                f"{role} calls tf.py_function or tf.numpy_function, which a SavedModel cannot "
                "carry. Write that step with TensorFlow ops."
            )

    def __call__(self, tensors: Sequence[tf.Tensor]) -> Tensors:
        return list(self.graph(*tensors))

    def _spec(self, leaf: Any) -> tf.TensorSpec:
        if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
            raise ConversionError(
                f"{self.role} returns a {type(leaf).__name__}. Make it a dense tensor."
            )
        tensor = tf.convert_to_tensor(leaf)
        return tf.TensorSpec(tensor.shape, tensor.dtype)
