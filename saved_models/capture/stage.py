"""A TensorFlow step before or after the JAX program."""

from collections.abc import Callable, Sequence
from typing import Literal

import jax
import tensorflow as tf

from jax2tf._base.errors import ConversionError
from jax2tf._base.graphs.effects import PYTHON_CALLS, Kind, Summary, kind
from jax2tf._base.graphs.walk import walk
from jax2tf._base.types import PyTree, Tensors

from .object_graph import ObjectGraph

_WRITES = (
    *("LookupTableInsert", "LookupTableRemove"),
    *("AssignVariableOp", "ResourceScatter", "ResourceStridedSliceAssign"),
)


class Stage:
    """`preprocess` or `postprocess`, as one graph from flat tensors to flat tensors."""

    def __init__(
        self,
        role: Literal["preprocess", "postprocess"],
        fn: Callable[..., PyTree],
        arguments: tuple[PyTree[tf.TensorSpec], ...],
    ) -> None:
        self.role = role
        specs, tree = jax.tree.flatten(arguments)

        @tf.autograph.experimental.do_not_convert
        def unflatten(tensors: Sequence[tf.Tensor]) -> PyTree:
            return jax.tree.unflatten(tree, tensors)

        @tf.autograph.experimental.do_not_convert
        def flatten(result: PyTree) -> Tensors:
            self.result = jax.tree.map(self._spec, result)
            return list(map(tf.convert_to_tensor, jax.tree.leaves(result)))

        # AutoGraph is left on, as it is for any TensorFlow function, for the user's code alone.
        function = tf.function(lambda *tensors: flatten(fn(*unflatten(tensors))))
        self.graph = function.get_concrete_function(
            *(tf.TensorSpec(s.shape, s.dtype) for s in specs)
        )
        reachable = ObjectGraph((fn,), lambda item: isinstance(item, tf.saved_model.Asset))
        self.assets = [asset for _, asset in reachable.targets]
        self.summary = Summary.of(self.graph)
        refuse_unsavable(self.graph.graph, role)

    def __call__(self, tensors: Sequence[tf.Tensor]) -> Tensors:
        return list(self.graph(*tensors))

    def _spec(self, leaf: object) -> tf.TensorSpec:
        if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
            raise ConversionError(
                f"{self.role} returns a {type(leaf).__name__}. Make it a dense tensor."
            )
        tensor = tf.convert_to_tensor(leaf)
        return tf.TensorSpec(tensor.shape, tensor.dtype)


def refuse_unsavable(graph: tf.Graph, subject: str) -> None:
    """Raises before any example has run, if a model cannot hold this TensorFlow code."""
    for op in walk(graph):
        if op.type in PYTHON_CALLS:
            raise ConversionError(
                f"{subject} calls tf.py_function or tf.numpy_function, which a SavedModel cannot "
                "carry. Write that step with TensorFlow ops."
            )
        if op.type.startswith(_WRITES) and kind(op) is Kind.OPAQUE:
            raise ConversionError(
                f"{subject} changes a table or a variable of strings, with {op.type}. That cannot "
                "be undone, so the model would keep its examples and the requests that it refuses. "
                "Fill the table before saving, or keep the state in a tf.Variable of numbers."
            )
