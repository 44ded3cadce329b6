"""The user's function on pytrees, and its traces as flat `TfFunction`s."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax.tree_util import PyTreeDef

from jax2tf._base.containers import untracked
from jax2tf._base.dtypes import is_key, tensor_spec, to_jax
from jax2tf._base.graphs.walk import walk
from jax2tf._base.types import PyTree, Tensors
from jax2tf._compat.tensorflow.graphs import adopt_gradient

from ..types import Array, Aval, Concrete
from .fingerprint import fingerprint
from .function import TfFunction, trace
from .replay import replay
from .results import check_declared, flatten_results
from .samples import refute_declaration

# One wrapped function keeps traces for so many types of arguments, and so many for each type.
_KEPT_TYPES = 64
_KEPT_BEHAVIOURS = 2
# These keep their own traces.
_TF_FUNCTIONS = tf.types.experimental.PolymorphicFunction, tf.types.experimental.ConcreteFunction


@dataclasses.dataclass(frozen=True)
class Layout:
    """The arguments apart from their arrays."""

    tree: PyTreeDef
    static: tuple[tuple[str, bool | str], ...]


@dataclasses.dataclass(eq=False)
class FlatCall:
    """The user's function on flat tensors. Each call leaves its results' structure in `tree`."""

    fn: Callable[..., PyTree]
    layout: Layout
    declared: PyTreeDef | None
    tree: PyTreeDef = dataclasses.field(init=False)

    def __call__(self, *tensors: tf.Tensor) -> Tensors:
        args, kwargs = self.layout.tree.unflatten(tensors)
        results, self.tree = flatten_results(self.fn(*args, **kwargs, **dict(self.layout.static)))
        if self.declared is not None and self.tree != self.declared:
            raise ValueError(
                "The pytree of the TensorFlow function results does not match the pytree of the "
                f"declared output_shape_dtype: it returns {self.tree}, not {self.declared}."
            )
        return results


def flatten_arguments(
    args: Sequence[PyTree], kwargs: dict[str, PyTree]
) -> tuple[list[Array], Layout]:
    static = {name: value for name, value in kwargs.items() if isinstance(value, bool | str)}
    dynamic = {name: value for name, value in kwargs.items() if name not in static}
    leaves, tree = jax.tree.flatten(untracked((args, dynamic)))
    return list(map(as_array, leaves)), Layout(tree, tuple(static.items()))


def as_array(leaf: object) -> Array:
    """The array that TensorFlow sees for a JAX value."""
    array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
    if array.dtype == jax.dtypes.float0:
        return np.zeros(array.shape, bool)
    if isinstance(array, jax.Array):
        return jax.random.key_data(array) if is_key(array.dtype) else array
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(
            f"call_tf takes arrays of numbers or booleans, but got {type(leaf).__name__} "
            f"({array.dtype}). Let the TensorFlow function close over other values."
        )
    narrowed = array.astype(to_jax(array.dtype), copy=False)
    if array.dtype.kind in "iu" and narrowed is not array and not np.array_equal(narrowed, array):
        raise OverflowError(
            f"call_tf: an argument has {array.dtype} values that do not fit in {narrowed.dtype}. "
            "Turn on 64-bit mode with jax.config.update('jax_enable_x64', True)."
        )
    return narrowed


class Callee:
    """The user's function, with its declared results and its traces.

    Python code may behave differently on each call, so each call traces it. A `fixed` function,
    such as a loaded one, is known not to change.
    """

    def __init__(
        self,
        fn: Callable[..., PyTree],
        output_shape_dtype: PyTree = ...,
        resources: Sequence[object] = (),
        *,
        fixed: bool = False,
    ) -> None:
        self._fn = fn
        self._resources = resources
        self._is_declared = output_shape_dtype is not ...
        self._declared_leaves, self._declared_tree = jax.tree.flatten(untracked(output_shape_dtype))
        self._fixed = fixed or isinstance(fn, _TF_FUNCTIONS)
        # For each type of arguments, the functions by their fingerprint and their results' tree.
        self._traces_for = functools.lru_cache(_KEPT_TYPES)(lambda *types: {})
        self._lock = threading.RLock()  # a layer that builds itself must do so in one thread

    def flat(self, layout: Layout) -> FlatCall:
        return FlatCall(self._fn, layout, self._declared_tree if self._is_declared else None)

    def traced(self, layout: Layout, arrays: Sequence[Array]) -> tuple[TfFunction, PyTreeDef]:
        """The function as it behaves now, for these types of arguments, and its results' tree."""
        avals = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
        with self._lock:
            traces = self._traces_for(layout, *avals, jax.config.jax_enable_x64)
            if not traces or not self._fixed or tf.config.functions_run_eagerly():
                self._trace(layout, avals, traces)
            (_, tree), function = next(reversed(traces.items()))
        return function, tree

    def unflatten(self, results: Sequence[Array], tree: PyTreeDef) -> PyTree:
        """Checks actual results against the declaration; traced ones already were."""
        if self._is_declared and not any(isinstance(r, jax.core.Tracer) for r in results):
            check_declared(results, self._declared_types())
        return tree.unflatten(results)

    def _trace(
        self, layout: Layout, avals: Sequence[Aval], traces: dict[Hashable, TfFunction]
    ) -> None:
        """Puts the present behaviour last. A known one keeps its derivatives and its HLO."""
        flat_call = self.flat(layout)
        concrete = trace(flat_call, list(map(tensor_spec, avals)))
        for op in walk(concrete.graph, calls=False):
            if op.type == "IdentityN":
                adopt_gradient(op)
        key = fingerprint(concrete), flat_call.tree
        traces[key] = traces.pop(key) if key in traces else self._function(concrete, avals)
        if len(traces) > _KEPT_BEHAVIOURS:
            del traces[next(iter(traces))]

    def _function(self, concrete: Concrete, avals: Sequence[Aval]) -> TfFunction:
        name = getattr(self._fn, "__name__", type(self._fn).__name__)
        build = lambda *tensors: replay(concrete, tensors)[0]
        function = TfFunction(name, build, avals, resources=self._resources)
        if self._is_declared:
            declared = self._declared_types()
            check_declared(function.concrete.structured_outputs, declared)
            if function.is_symbolic:
                refute_declaration(function, declared)
            function.out_shapes = [aval.shape for aval in declared]
        return function

    def _declared_types(self) -> list[Aval]:
        return [
            jax.ShapeDtypeStruct(tuple(x.shape), to_jax(x.dtype)) for x in self._declared_leaves
        ]
