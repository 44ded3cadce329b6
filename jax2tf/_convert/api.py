"""The public functions that take JAX to TensorFlow."""

import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from .._base.containers import untracked
from .._base.dtypes import narrow, to_jax, to_tf
from .._base.shapes import check_shapes, specs_per_leaf, symbolic_shapes
from .._compat.jax import exports
from .._compat.tensorflow import tf_runtime
from .._xla import Target, checked_platforms
from .arguments import flatten, under_transformation
from .computation import BACKENDS, ComputationOptions
from .parameters import Parameters
from .tracing import ExportedFunction, Settings, name_of, parameters_of, plan_call

DisabledSafetyCheck = jax.export.DisabledSafetyCheck


def convert(
    fun_jax: Callable[..., Any] | jax.export.Exported,
    *,
    polymorphic_shapes: Any = None,
    polymorphic_constraints: Sequence[str] = (),
    with_gradient: bool = True,
    backend: str | None = None,
    enable_xla: bool = True,
    native_serialization: bool = True,
    native_serialization_platforms: Sequence[str] | None = None,
    native_serialization_disabled_checks: Sequence[DisabledSafetyCheck] = (),
) -> Callable[..., Any]:
    """Returns a TensorFlow function that computes what `jax.jit(fun_jax)` does.

    It takes and returns pytrees. Leaves may be tensors, variables, arrays or numbers; bools and
    strings are static. As with `jax.jit`, `fun_jax` is traced once for each kind of arguments and
    JAX configuration, and whatever it closes over is read then.

    Args:
      fun_jax: a callable, or a `jax.export.Exported`.
      polymorphic_shapes: the symbolic shapes of the positional arguments, as a prefix of their
        pytree. Each is None or a string such as "batch, 2*n, _, ...", where `_` is the argument's
        own size. With None, an unknown leading size is one batch size shared by all arguments, and
        each other unknown size stands alone.
      polymorphic_constraints: facts about those sizes, such as "n >= 8".
      with_gradient: whether TensorFlow can differentiate the result, with JAX's derivatives.
      backend: "xla" (the default) for one XlaCallModule op, "tf" for plain ops only, or "auto" for
        plain ops with XLA where there are none.
      enable_xla: False is the same as `backend="tf"`.
      native_serialization: has no effect; `backend` took its place.
      native_serialization_platforms: any of "cpu", "cuda", "rocm" and "tpu" to compile for. The
        default is JAX's own platform.
      native_serialization_disabled_checks: the safety checks of `jax.export` to leave out.
    """
    fn = _cacheable(fun_jax)
    platforms = native_serialization_platforms or None
    target = Target(
        platforms=platforms and checked_platforms(platforms, "native_serialization_platforms"),
        disabled_checks=native_serialization_disabled_checks,
    )
    polymorphic_shapes = untracked(polymorphic_shapes)
    specs, spec_tree = jax.tree.flatten(polymorphic_shapes)
    if isinstance(polymorphic_constraints, str):
        polymorphic_constraints = [polymorphic_constraints]
    settings = Settings(
        ComputationOptions(_backend(backend, enable_xla), target, bool(with_gradient)),
        tuple(specs),
        spec_tree,
        tuple(polymorphic_constraints),
    )
    parameters = parameters_of(fn)
    spec_count = len(polymorphic_shapes) if type(polymorphic_shapes) in (list, tuple) else 0

    @tf.autograph.experimental.do_not_convert
    def converted(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = parameters.without_defaults(args, kwargs)
        # polymorphic_shapes counts by position, however the caller passes an argument.
        for name in parameters.positional[len(args) : spec_count]:
            if name not in kwargs:
                break
            args = (*args, kwargs.pop(name))
        return _call(fn, settings, (args, kwargs))

    converted.__name__ = converted.__qualname__ = name_of(fn)
    converted.__doc__ = getattr(fun_jax, "__doc__", None)
    converted.__signature__ = parameters.signature
    return converted


def _cacheable(fn: Any) -> Callable[..., Any]:
    if isinstance(fn, jax.export.Exported):
        return ExportedFunction(fn)
    if not callable(fn):
        raise TypeError(f"Expected a callable value, got {fn!r:.80}")
    if isinstance(fn, types.FunctionType | functools.partial | jax.stages.Wrapped):
        return fn
    # A module may be unhashable, and may have changed since it was last converted.
    return functools.partial(fn)


def _backend(backend: str | None, enable_xla: bool) -> str:
    if backend is None:
        return "xla" if enable_xla else "tf"
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, but got {backend!r}.")
    if not enable_xla and backend != "tf":
        raise ValueError(f"enable_xla=False means backend='tf', but backend is {backend!r}.")
    return backend


def _call(fn: Callable[..., Any], settings: Settings, arguments: Any) -> Any:
    if not exports.outside_transformations():
        raise under_transformation()
    tensors, kinds, tree = flatten(arguments)
    plan = plan_call(fn, settings, tree, kinds, tf.executing_eagerly(), exports.other_config())
    for index in plan.casts:
        tensors[index] = narrow(tensors[index], plan.avals[index].dtype, plan.names[index])
    if not plan.is_checked:
        tensors = check_shapes(plan.names, plan.avals, tensors)
    return plan.traced.out_tree.unflatten(plan.traced(tensors))


def dtype_of_val(val: Any) -> tf.DType:
    """The TensorFlow dtype of `val` by JAX's rules, which depend on `jax_enable_x64`."""
    if tf.is_tensor(val):
        return to_tf(to_jax(val.dtype))
    return to_tf(jax.typeof(val).dtype)


def eval_polymorphic_shape(
    fun_jax: Callable[..., Any], *, polymorphic_shapes: Any = None
) -> Callable[..., Any]:
    """Like `jax.eval_shape`, with symbolic sizes.

    The returned function takes values that have a `shape` and a `dtype`. It gives the results as
    `jax.ShapeDtypeStruct`s, and their shapes as strings to pass on as `polymorphic_shapes`.
    """

    def evaluate(*args: Any) -> tuple[Any, Any]:
        args = untracked(args)
        leaves, tree = jax.tree.flatten(args)
        leaves = [leaf if hasattr(leaf, "shape") else jax.typeof(leaf) for leaf in leaves]
        shapes = symbolic_shapes(
            Parameters(fun_jax).leaf_names(args, {}),
            [leaf.shape for leaf in leaves],
            specs_per_leaf(polymorphic_shapes, args),
        )
        dtypes = [to_jax(x.dtype) for x in leaves]
        specs = jax.tree.unflatten(tree, map(jax.ShapeDtypeStruct, shapes, dtypes))
        result = jax.eval_shape(fun_jax, *specs)
        return result, jax.tree.map(lambda spec: str(spec.shape), result)

    return evaluate


def split_to_logical_devices(
    tensor: tf.Tensor, partition_dimensions: Sequence[int] | None
) -> tf.Tensor:
    """Annotates `tensor` as split into that many parts on each axis; None is replicated."""
    if partition_dimensions is None:
        return tf_runtime.split_across_devices(tensor, None)
    tiles = np.arange(math.prod(partition_dimensions)).reshape(partition_dimensions)
    return tf_runtime.split_across_devices(tensor, tiles)
