"""The user's function on pytrees, and its traces as flat `TfFunction`s."""

import collections
import dataclasses
import enum
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

from jax2tf._base.containers import untracked
from jax2tf._base.dtypes import is_key, tensor_spec, to_jax
from jax2tf._base.graphs.walk import walk
from jax2tf._base.types import Tensors
from jax2tf._compat.tensorflow.graphs import adopt_gradient

from .concrete import trace
from .fingerprint import fingerprint
from .function import TfFunction
from .inference import check_symbolic_declaration
from .replay import replay
from .results import check_declared, check_tree, flatten_results

# One wrapped function keeps traces for so many types of arguments, and so many for each type.
_KEPT_TYPES = 64
_KEPT_BEHAVIOURS = 2
# These keep their own traces.
_TF_FUNCTIONS = tf.types.experimental.PolymorphicFunction, tf.types.experimental.ConcreteFunction


class Default(enum.Enum):
    INFER = "infer"


@dataclasses.dataclass(frozen=True)
class Layout:
    """The arguments apart from their arrays."""

    tree: Any
    static: tuple[tuple[str, bool | str], ...]

    def call(self, fn: Callable[..., Any], tensors: Sequence[tf.Tensor]) -> Any:
        args, kwargs = self.tree.unflatten(tensors)
        return fn(*args, **kwargs, **dict(self.static))


def flatten_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Layout]:
    static = {name: value for name, value in kwargs.items() if isinstance(value, bool | str)}
    dynamic = {name: value for name, value in kwargs.items() if name not in static}
    leaves, tree = jax.tree.flatten(untracked((args, dynamic)))
    return list(map(as_array, leaves)), Layout(tree, tuple(static.items()))


def as_array(leaf: Any) -> Any:
    """The array that TensorFlow sees for a JAX value."""
    if isinstance(leaf, jax.Array):
        if is_key(leaf.dtype):
            return jax.random.key_data(leaf)
        if leaf.dtype != jax.dtypes.float0:
            return leaf
        return np.zeros(leaf.shape, bool)
    array = np.asarray(leaf)
    if array.dtype == jax.dtypes.float0:
        return np.zeros(array.shape, bool)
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


@dataclasses.dataclass(frozen=True, eq=False)
class _Trace:
    fingerprint: Hashable
    function: TfFunction
    tree: Any


class Callee:
    """The user's function, with its declared results and its traces.

    Python code may behave differently on each call, so each call traces it. A `fixed` function,
    such as a loaded one, is known not to change.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        output_shape_dtype: Any = Default.INFER,
        resources: Sequence[Any] = (),
        *,
        fixed: bool = False,
    ) -> None:
        self._fn = fn
        self._resources = resources
        self._declared = None
        if output_shape_dtype is not Default.INFER:
            self._declared = jax.tree.flatten(untracked(output_shape_dtype))
        self._fixed = fixed or isinstance(fn, _TF_FUNCTIONS)
        self._traces: collections.OrderedDict[Hashable, list[_Trace]] = collections.OrderedDict()
        self._lock = threading.RLock()  # a layer that builds itself must do so in one thread

    def call_flat(self, layout: Layout, *tensors: tf.Tensor) -> tuple[Tensors, Any]:
        results, tree = flatten_results(layout.call(self._fn, tensors))
        if self._declared is not None:
            check_tree(tree, self._declared[1])
        return results, tree

    def traced(self, layout: Layout, arrays: Sequence[Any]) -> tuple[TfFunction, Any]:
        """The function as it behaves now, for these types of arguments, and its results' tree."""
        avals = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
        key = (layout, *avals, jax.config.jax_enable_x64)
        with self._lock:
            earlier = self._traces.get(key, [])
            is_known = earlier and self._fixed and not tf.config.functions_run_eagerly()
            found = earlier[0] if is_known else self._trace(layout, avals, earlier)
            others = [other for other in earlier if other is not found]
            self._traces[key] = [found, *others][:_KEPT_BEHAVIOURS]
            self._traces.move_to_end(key)
            if len(self._traces) > _KEPT_TYPES:
                self._traces.popitem(last=False)
        return found.function, found.tree

    def unflatten(self, results: Sequence[Any], tree: Any) -> Any:
        if self._declared is not None and not any(isinstance(r, jax.core.Tracer) for r in results):
            check_declared(results, self._declared_types())
        return tree.unflatten(results)

    def _trace(self, layout: Layout, avals: Sequence[Any], earlier: Sequence[_Trace]) -> _Trace:
        """An earlier trace if it is the same program, since its derivatives and HLO are made."""
        tree = None

        def flat_fn(*tensors: tf.Tensor) -> Tensors:
            nonlocal tree
            results, tree = self.call_flat(layout, *tensors)
            return results

        concrete = trace(flat_fn, list(map(tensor_spec, avals)))
        for op in walk(concrete.graph, calls=False):
            if op.type == "IdentityN":
                adopt_gradient(op)
        identity = fingerprint(concrete), tree
        for known in earlier:
            if known.fingerprint == identity:
                return known
        name = getattr(self._fn, "__name__", type(self._fn).__name__)
        build = lambda *tensors: replay(concrete, tensors)[0]
        function = TfFunction(name, build, avals, resources=self._resources)
        if self._declared is not None:
            declared = self._declared_types()
            check_declared(function.concrete.structured_outputs, declared)
            if function.is_symbolic:
                check_symbolic_declaration(function, declared)
            function.out_shapes = [aval.shape for aval in declared]
        return _Trace(identity, function, tree)

    def _declared_types(self) -> list[jax.ShapeDtypeStruct]:
        assert self._declared is not None
        return [
            jax.ShapeDtypeStruct(tuple(leaf.shape), to_jax(leaf.dtype))
            for leaf in self._declared[0]
        ]
