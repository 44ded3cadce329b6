"""The public functions that take JAX to TensorFlow."""

import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
import tensorflow as tf

from .._base.containers import untracked
from .._base.dtypes import to_jax, to_tf
from .._base.shapes import as_texts, specs_per_leaf, symbolic_shapes
from .._base.types import PyTree
from .._compat.jax import exports
from .._compat.tensorflow import tf_runtime
from .._xla import Target, checked_platforms
from .arguments import flatten, under_transformation
from .computation import BACKENDS
from .emitter import ComputationOptions
from .exported import ExportedFunction
from .plans import ConvertSettings, plan_call, python_signature
from .python_signature import PythonSignature, name_of

DisabledSafetyCheck = jax.export.DisabledSafetyCheck


def convert(
    fun_jax: Callable[..., PyTree] | jax.export.Exported,
    *,
    polymorphic_shapes: PyTree[str | None] = None,
    polymorphic_constraints: Sequence[str] = (),
    with_gradient: bool = True,
    backend: Literal["xla", "tf", "auto"] | None = None,
    enable_xla: bool = True,
    native_serialization: bool = True,
    native_serialization_platforms: Sequence[str] | None = None,
    native_serialization_disabled_checks: Sequence[DisabledSafetyCheck] = (),
) -> Callable[..., PyTree[tf.Tensor]]:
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

    Returns:
      A function with the parameters of `fun_jax`. It runs eagerly and in `tf.function`, and the
      errors below that depend on its arguments come from its calls.

    Raises:
      ShapeError: an argument's shape does not fit `polymorphic_shapes` or the constraints. A graph
        that meets such a shape as it runs raises `tf.errors.InvalidArgumentError`. Or the Python
        code branches on an unknown size that `polymorphic_shapes` does not name.
      ConversionError: the back end cannot express a part of the program.
      TypeError: `fun_jax` is not callable, or an argument holds something that JAX cannot take.
      ValueError: an option is not valid, or the call is inside a JAX transformation.

    Example:
      row_sums = jax2tf.convert(lambda x: x.sum(1), polymorphic_shapes=["batch, n"])
      in_graph = tf.function(row_sums, [tf.TensorSpec([None, None])])
      in_graph(tf.ones([2, 5]))  # [5., 5.]
    """
    fn = _cacheable(fun_jax)
    platforms = native_serialization_platforms or None
    target = Target(
        platforms=platforms and checked_platforms(platforms, "native_serialization_platforms"),
        disabled_checks=native_serialization_disabled_checks,
    )
    polymorphic_shapes = untracked(polymorphic_shapes)
    specs, spec_tree = jax.tree.flatten(polymorphic_shapes)
    settings = ConvertSettings(
        ComputationOptions(_backend(backend, enable_xla), target, bool(with_gradient)),
        tuple(specs),
        spec_tree,
        as_texts(polymorphic_constraints),
    )
    signature = python_signature(fn)
    spec_count = len(polymorphic_shapes) if type(polymorphic_shapes) in (list, tuple) else 0

    @tf.autograph.experimental.do_not_convert
    def converted(*args: PyTree, **kwargs: PyTree) -> PyTree[tf.Tensor]:
        if not exports.outside_transformations():
            raise under_transformation()
        args, kwargs = signature.without_defaults(args, kwargs)
        # polymorphic_shapes counts by position, however the caller passes an argument.
        for name in signature.positional[len(args) : spec_count]:
            if name not in kwargs:
                break
            args = (*args, kwargs.pop(name))
        tensors, kinds, tree = flatten((args, kwargs))
        plan = plan_call(fn, settings, tree, kinds, tf.executing_eagerly(), exports.other_config())
        return plan.run(tensors)

    converted.__name__ = converted.__qualname__ = name_of(fn)
    converted.__doc__ = getattr(fun_jax, "__doc__", None)
    converted.__signature__ = signature.shown
    return converted


def _cacheable(fn: object) -> Callable[..., PyTree]:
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


def dtype_of_val(val: Any) -> tf.DType:
    """The TensorFlow dtype of `val` by JAX's rules, which depend on `jax_enable_x64`.

    Args:
      val: a tensor, a variable, an array or a Python number.

    Raises:
      TypeError: JAX has no arrays of that type, as for a string.

    Example:
      jax2tf.dtype_of_val(np.float64(1))  # tf.float32
    """
    if tf.is_tensor(val):
        return to_tf(to_jax(val.dtype))
    return to_tf(jax.typeof(val).dtype)


def eval_polymorphic_shape(
    fun_jax: Callable[..., PyTree], *, polymorphic_shapes: PyTree[str | None] = None
) -> Callable[..., tuple[PyTree[jax.ShapeDtypeStruct], PyTree[str]]]:
    """Like `jax.eval_shape`, with symbolic sizes.

    Args:
      fun_jax: the function whose results are of interest. It is traced, and not run.
      polymorphic_shapes: the symbolic shapes of its positional arguments, as in `convert`.

    Returns:
      A function of values that have a `shape` and a `dtype`. It gives the results as
      `jax.ShapeDtypeStruct`s, and their shapes as strings to pass on as `polymorphic_shapes`.

    Raises:
      ShapeError: from that function, if a specification is malformed or has another rank than
        its argument.

    Example:
      twice = jax2tf.eval_polymorphic_shape(lambda x: jnp.tile(x, 2), polymorphic_shapes=["n"])
      specs, shapes = twice(np.ones(3, np.float32))  # shapes is "(2*n,)"
    """

    def evaluate(*args: PyTree) -> tuple[PyTree, PyTree]:
        args = untracked(args)
        leaves, tree = jax.tree.flatten(args)
        leaves = [leaf if hasattr(leaf, "shape") else jax.typeof(leaf) for leaf in leaves]
        shapes = symbolic_shapes(
            PythonSignature(fun_jax).leaf_names(args, {}),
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
    """Annotates a tensor for a runtime that partitions a graph over devices, as a TPU's does.

    Args:
      tensor: the tensor to annotate. Its value does not change.
      partition_dimensions: the number of parts along each axis, or None for a copy on each device.

    Example:
      halves = jax2tf.split_to_logical_devices(images, [1, 2, 1, 1])  # top and bottom
    """
    if partition_dimensions is None:
        return tf_runtime.split_across_devices(tensor, None)
    tiles = np.arange(math.prod(partition_dimensions)).reshape(partition_dimensions)
    return tf_runtime.split_across_devices(tensor, tiles)
