"""`load` and `from_tf`: choosing the TensorFlow function of a model, and fitting its arguments."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from jax2tf._base.errors import ModelError, ShapeError
from jax2tf._base.graphs.effects import Kind, Summary
from jax2tf._base.graphs.walk import CALLS
from jax2tf._base.types import StrPath
from jax2tf._call_tf.model import TfModel, make_model
from jax2tf._call_tf.tracing.concrete import trace
from jax2tf._call_tf.tracing.results import flatten_results

from .store.folder import (
    DEFAULT_SIGNATURE,
    DRY_RUN_PREFIX,
    PYTHON_OPS,
    explain_load_errors,
    local_path,
)

# The functions behind the default signature of `save`'s and Keras's exports. They take and return
# the model's own structures, where a signature has only flat dictionaries.
_MAIN_FUNCTIONS = ("__call__", "serve")


def load(
    path: StrPath, signature: str | None = None, *, tags: Sequence[str] | None = None
) -> TfModel:
    """A SavedModel as a pure JAX model, with `params`, `state` and `apply`.

    Args:
      path: the folder that holds saved_model.pb. No Python code is run from it.
      signature: a signature's name, or else a saved function's. By default, the model's
        `__call__` or `serve` function, "serving_default", or the only one there is.
      tags: chooses among the graphs of a TensorFlow 1 model.
    """
    with explain_load_errors(path), tf.init_scope():
        root = tf.saved_model.load(str(local_path(path)), tags)
    function = _choose(root, signature, path)
    traces = getattr(function, "concrete_functions", [function])
    summaries = list(map(Summary.of, traces))
    if any(summary.op_types & PYTHON_OPS for summary in summaries):
        raise ModelError(
            f"'{path}' calls a Python function, which a SavedModel does not contain. Export it "
            "again with TensorFlow ops in place of tf.py_function and tf.numpy_function."
        )
    if function in root.signatures.values():
        fn = _signature_caller(function)
    else:
        only = traces[0].structured_input_signature[0] if len(traces) == 1 else ()
        fn = _caller(function, only, check_shapes=True)
    return _model(root, fn, [], summaries, fixed=True)


def from_tf(obj: Callable[..., Any], *specs: Any, **keywords: Any) -> TfModel:
    """A Keras layer, a `tf.Module` or a TensorFlow function as a pure JAX model.

    Args:
      obj: the callable. Its variables are read now; `write_back` assigns to them.
      *specs: a pytree of `tf.TensorSpec`s or example arrays for each argument. A layer that is
        already built needs none.
      **keywords: passed on each call that does not give them itself, such as `training=True`.
    """
    if not callable(obj):
        raise TypeError(f"from_tf needs a callable, but got {type(obj).__name__}.")
    specs = jax.tree.map(_as_spec, specs or tuple(getattr(obj, "input_signature", None) or ()))
    fn = _caller(functools.partial(obj, **keywords), specs, check_shapes=False)
    summaries = []
    if specs:
        leaves, tree = jax.tree.flatten(specs)
        flat_fn = lambda *tensors: flatten_results(fn(*jax.tree.unflatten(tree, tensors)))[0]
        summaries.append(Summary.of(trace(flat_fn, leaves)))
    own = getattr(getattr(obj, "__self__", obj), "variables", ())
    return _model(obj, fn, own, summaries, fixed=False)


def _model(
    tf_object: Any,
    fn: Callable[..., Any],
    own: Sequence[Any],
    summaries: Sequence[Summary],
    *,
    fixed: bool,
) -> TfModel:
    written = {id(variable) for summary in summaries for variable in summary.written}
    found = [*own, *(variable for summary in summaries for variable in summary.variables)]
    variables = [(n, v, trainable and id(v) not in written) for n, v, trainable in _describe(found)]
    random = any(Kind.RANDOM in summary.kinds for summary in summaries)
    return make_model(tf_object, fn, variables, random=random, fixed=fixed)


def _describe(variables: Sequence[Any]) -> Iterator[tuple[str, tf.Variable, bool]]:
    for variable in variables:
        if isinstance(variable, tf.Variable):
            yield variable.name.removesuffix(":0"), variable, variable.trainable
        elif isinstance(getattr(variable, "value", None), tf.Variable):  # Keras wraps its own
            yield variable.path, variable.value, variable.trainable
        else:
            raise ModelError(
                "this model's variables are not TensorFlow's. For Keras, set "
                "KERAS_BACKEND=tensorflow, or use its stateless_call on the JAX back end."
            )


def _as_spec(leaf: Any) -> tf.TensorSpec:
    if isinstance(leaf, tf.TensorSpec):
        return leaf
    if not hasattr(leaf, "shape"):
        raise TypeError(f"from_tf takes tf.TensorSpecs or arrays, but got {type(leaf).__name__}.")
    return tf.TensorSpec(leaf.shape, leaf.dtype)


def _choose(root: Any, name: str | None, path: StrPath) -> Any:
    saved = {k: f for k, f in vars(root).items() if getattr(f, "concrete_functions", None)}
    signatures = {k: f for k, f in root.signatures.items() if not k.startswith(DRY_RUN_PREFIX)}
    choices = {**saved, **signatures}
    if name is None:
        if main := [saved[candidate] for candidate in _MAIN_FUNCTIONS if candidate in saved]:
            return main[0]
        alone = list(signatures or saved)
        preferred = [DEFAULT_SIGNATURE, *alone * (len(alone) == 1)]
        name = next((candidate for candidate in preferred if candidate in choices), None)
    if name in choices:
        return choices[name]
    if not choices:
        raise ModelError(f"'{path}' has no signature and no saved function to call.")
    problem = "has no default signature" if name is None else f"has no signature '{name}'"
    raise ModelError(f"'{path}' {problem}. Pass one of {sorted(choices)} as `signature`.")


def _caller(fn: Callable[..., Any], specs: Any, *, check_shapes: bool) -> Callable[..., Any]:
    """Calls `fn` with its positional arguments in the types of `specs`, if they line up."""
    wanted = [spec for spec in jax.tree.leaves(specs) if isinstance(spec, tf.TypeSpec)]

    def model(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        if len(leaves) == len(wanted):
            names = [getattr(spec, "name", None) or str(i) for i, spec in enumerate(wanted)]
            fitted = [_fitted(*triple, check_shapes) for triple in zip(names, leaves, wanted)]
            args = jax.tree.unflatten(tree, fitted)
        return fn(*args, **kwargs)

    return model


def _signature_caller(signature: Any) -> Callable[..., Any]:
    """Calls a signature with its inputs by name, as one dictionary, or in their original order."""
    specs = signature.structured_input_signature[1]
    order = _argument_order(signature)

    def model(*args: Any, **kwargs: Any) -> Any:
        match args:
            case [Mapping() as named] if named.keys() <= specs.keys():
                args, kwargs = (), {**named, **kwargs}
        leaves = jax.tree.leaves(args)
        given = {**dict(zip(order, leaves)), **kwargs}
        if given.keys() != specs.keys() or len(leaves) + len(kwargs) != len(specs):
            raise TypeError(
                f"the signature takes the inputs {order or sorted(specs)}"
                f"{'' if order else ' by name'}, but got {len(leaves)} by position and "
                f"{sorted(kwargs)} by name."
            )
        return signature(**{name: _fitted(name, given[name], specs[name], True) for name in specs})

    return model


def _argument_order(signature: Any) -> list[str]:
    """A signature sorts its inputs by name, but passes them to its function as that declared."""
    names = list(signature.structured_input_signature[1])
    if len(names) == 1:
        return names
    by_tensor = {tensor.ref(): name for name, tensor in zip(sorted(names), signature.inputs)}
    for op in signature.graph.get_operations():
        order = [by_tensor[tensor.ref()] for tensor in op.inputs if tensor.ref() in by_tensor]
        if op.type in CALLS and sorted(order) == sorted(names):
            return order
    return []


def _fitted(name: str, tensor: tf.Tensor, spec: Any, check_shape: bool) -> tf.Tensor:
    """JAX has no 64-bit values by default, so inputs are widened to what the model takes."""
    if not isinstance(spec, tf.TensorSpec) or spec.dtype == tf.string:
        raise ModelError(
            f"the input '{name}' is {spec}, which JAX has no arrays for. Make it inside a "
            "function that calls the model, and wrap that with jax2tf.from_tf."
        )
    if check_shape and not spec.shape.is_compatible_with(tensor.shape):
        raise ShapeError(
            f"input '{name}' has shape {tensor.shape}, but the model expects {spec.shape}."
        )
    if tensor.dtype == spec.dtype:
        return tensor
    widens = np.can_cast(tensor.dtype.as_numpy_dtype, spec.dtype.as_numpy_dtype)
    if not (widens or (spec.dtype.is_floating and not tensor.dtype.is_complex)):
        raise TypeError(
            f"input '{name}' is {tensor.dtype.name}, but the model expects {spec.dtype.name}."
        )
    return tf.cast(tensor, spec.dtype)
