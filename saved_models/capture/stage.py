"""A TensorFlow step before or after the JAX program."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import jax
import numpy as np
import tensorflow as tf

from jax2tf._base.errors import ConversionError
from jax2tf._base.graphs.effects import PYTHON_CALLS, Kind, Summary, kind
from jax2tf._base.graphs.walk import walk
from jax2tf._base.types import NamedArrays, PyTree, Shape, Tensors

from .clients import composites
from .object_graph import ObjectGraph

_WRITES = (
    *("LookupTableInsert", "LookupTableRemove"),
    *("AssignVariableOp", "ResourceScatter", "ResourceStridedSliceAssign"),
)


class Stage:
    """`preprocess` or `postprocess`, as one graph from flat tensors to flat tensors.

    A ragged or sparse tensor is flat as its components. `names` are those of the client's inputs.
    """

    def __init__(
        self,
        role: Literal["preprocess", "postprocess"],
        fn: Callable[..., PyTree],
        arguments: tuple[PyTree[tf.TensorSpec], ...],
        names: Sequence[str] = (),
    ) -> None:
        self.role = role
        specs, tree = jax.tree.flatten(arguments)

        @tf.autograph.experimental.do_not_convert
        def unflatten(tensors: Sequence[tf.Tensor]) -> PyTree:
            args = jax.tree.unflatten(tree, tensors)
            if not composites.holds_composite(args):
                return args
            named = jax.tree.unflatten(tree, names)
            args = jax.tree.map(composites.checked, args, named, is_leaf=composites.is_composite)
            return jax.tree.map(composites.assembled, args, is_leaf=composites.is_composite)

        @tf.autograph.experimental.do_not_convert
        def flatten(result: PyTree) -> Tensors:
            if role == "postprocess":
                result = jax.tree.map(composites.taken_apart, result)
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

    def attempt(self, arrays: Iterable[np.ndarray]) -> Tensors | None:
        """The results, or None if the graph refuses these inputs. No variable changes."""
        try:
            with restoring(self.summary.written), tf.device("CPU"):
                return self(list(map(tf.constant, arrays)))
        except tf.errors.OpError:
            return None

    def result_shapes(self, requests: Iterable[NamedArrays]) -> list[list[Shape]]:
        """The shapes of the results, for each request that the graph accepts."""
        results = (self.attempt(request.values()) for request in requests)
        return [[tuple(x.shape) for x in tensors] for tensors in results if tensors is not None]

    def _spec(self, leaf: object) -> tf.TensorSpec:
        if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
            raise ConversionError(
                f"{self.role} returns a {type(leaf).__name__}, which JAX has no arrays for. Pad it "
                "with to_tensor or tf.sparse.to_dense, or return its components."
            )
        tensor = tf.convert_to_tensor(leaf)
        return tf.TensorSpec(tensor.shape, tensor.dtype)


@contextlib.contextmanager
def restoring(variables: Sequence[tf.Variable]) -> Iterator[None]:
    """Undoes what the block does to these variables."""
    values = [variable.read_value() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values):
            variable.assign(value)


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
