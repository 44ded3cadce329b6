"""`load`: opening a SavedModel, and choosing which of its functions JAX calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import tensorflow as tf

from jax2tf._base.errors import ModelError
from jax2tf._base.graphs.effects import PYTHON_CALLS, Summary
from jax2tf._base.graphs.walk import CALLS, bodies
from jax2tf._base.types import PyTree, StrPath
from jax2tf._call_tf import TfModel, fit_input, make_model, with_fitted_inputs
from jax2tf._compat.tensorflow.graphs import signature_inputs

from .store.folder import (
    DEFAULT_SIGNATURE,
    DRY_RUN_PREFIX,
    explain_load_errors,
    local_path,
)

type Concrete = tf.types.experimental.ConcreteFunction

# The functions behind the default signature of `save`'s and Keras's exports. They take and return
# the model's own structures, where a signature has only flat dictionaries.
_MAIN_FUNCTIONS = ("__call__", "serve")


def load(
    path: StrPath, signature: str | None = None, *, tags: Sequence[str] | None = None
) -> TfModel:
    """Opens a SavedModel as a pure JAX model.

    Args:
      path: the folder that holds saved_model.pb. No Python code is run from it.
      signature: a signature's name, or else a saved function's. By default, the model's
        `__call__` or `serve` function, "serving_default", or the only one there is.
      tags: chooses among the graphs of a TensorFlow 1 model.

    Returns:
      A model with `params`, `state` and `apply`, which is itself a pytree.

    Raises:
      ModelError: if the folder is missing or damaged, has no such signature, holds a function
        that calls Python code, or uses a custom op whose library has not been loaded. The ops of
        tensorflow-text are loaded for you.

    Example:
      >>> model = jax2tf.load("classifier")
      >>> logits, state = jax.jit(model.apply)(model.params, model.state, images)
    """
    if isinstance(tags, str):
        tags = [tags]
    with explain_load_errors(path, tags, served_only=False), tf.init_scope():
        root = tf.saved_model.load(str(local_path(path)), tags)
    function = _choose(root, signature, path)
    traces = getattr(function, "concrete_functions", [function])
    summaries = list(map(Summary.of, traces))
    if any(summary.op_types.intersection(PYTHON_CALLS) for summary in summaries):
        raise ModelError(
            f"'{path}' calls a Python function, which a SavedModel does not contain. Export it "
            "again with TensorFlow ops in place of tf.py_function and tf.numpy_function."
        )
    if function in root.signatures.values():
        inputs = signature_inputs(function)
        order = _argument_order(function.graph, inputs)
        fn = _signature_caller(function, order)
        arguments = {name: name for name in order or inputs}
    else:
        only = traces[0].structured_input_signature[0] if len(traces) == 1 else ()
        fn = with_fitted_inputs(function, only, check_shapes=True)
        arguments = _named_arguments(traces[0], root.signatures.get(DEFAULT_SIGNATURE))
    return make_model(root, fn, summaries, fixed=True, arguments=arguments)


def _named_arguments(trace: Concrete, signature: Concrete | None) -> dict[str, PyTree[str]]:
    """The names of the tensors in each argument of a saved function, for those that have any.

    They are those of the default signature's inputs, where that passes them on to the function.
    """
    served: list[str | None] = []
    if signature is not None:
        names = {tensor.name: name for name, tensor in signature_inputs(signature).items()}
        served = _passed_on(signature.graph, names, tf.compat.as_str(trace.name))
    remaining = iter(served)

    def name(spec: object) -> str | None:
        if not isinstance(spec, tf.TensorSpec):
            return None
        # TensorFlow writes the path of a tensor in its argument with slashes.
        return next(remaining, None) or (spec.name or "").replace("/", "_") or None

    named = tf.nest.map_structure(name, trace.structured_input_signature[0])
    return {
        parameter: names
        for parameter, names in zip(trace.function_type.parameters, named)
        if jax.tree.leaves(names)
    }


def _passed_on(graph: tf.Graph, names: Mapping[str, str | None], callee: str) -> list[str | None]:
    """What `names` has for each operand in the graph's call of `callee`, at any depth."""
    for op in (op for op in graph.get_operations() if op.type in CALLS):
        operands = [names.get(tensor.name) for tensor in op.inputs]
        if op.get_attr("f").name == callee:
            return operands
        ((body, _),) = bodies(op)
        inner = {tensor.name: name for tensor, name in zip(body.inputs, operands)}
        if found := _passed_on(body, inner, callee):
            return found
    return []


def _choose(root: Any, name: str | None, path: StrPath) -> Any:
    """The signature or saved function of this name, or else the default one."""
    saved = {k: f for k, f in vars(root).items() if getattr(f, "concrete_functions", None)}
    signatures = {k: f for k, f in root.signatures.items() if not k.startswith(DRY_RUN_PREFIX)}
    choices = {**saved, **signatures}
    if name is None:
        if main := [saved[candidate] for candidate in _MAIN_FUNCTIONS if candidate in saved]:
            return main[0]
        if DEFAULT_SIGNATURE in choices:
            name = DEFAULT_SIGNATURE
        elif len(signatures or saved) == 1:
            (name,) = signatures or saved
    if name in choices:
        return choices[name]
    if not choices:
        raise ModelError(f"'{path}' has no signature and no saved function to call.")
    problem = "has no default signature" if name is None else f"has no signature '{name}'"
    raise ModelError(f"'{path}' {problem}. Pass one of {sorted(choices)} as `signature`.")


def _signature_caller(signature: Concrete, order: list[str]) -> Callable[..., PyTree]:
    """Calls a signature with its inputs by name, as one dictionary, or in their original order."""
    inputs = signature_inputs(signature)
    specs = {name: tf.TensorSpec.from_tensor(tensor) for name, tensor in inputs.items()}

    def model(*args: PyTree, **kwargs: tf.Tensor) -> PyTree:
        match args:
            case [Mapping() as named]:
                args, kwargs = (), {**named, **kwargs}
        leaves = jax.tree.leaves(args)
        given = {**dict(zip(order, leaves)), **kwargs}
        if given.keys() != specs.keys() or len(leaves) + len(kwargs) != len(specs):
            wanted = order or f"{sorted(specs)} by name"
            raise TypeError(
                f"the signature takes the inputs {wanted}, but got {len(leaves)} by position and "
                f"{sorted(kwargs)} by name."
            )
        return signature(**{name: fit_input(name, given[name], specs[name]) for name in specs})

    return model


def _argument_order(graph: tf.Graph, inputs: Mapping[str, tf.Tensor]) -> list[str]:
    """A signature sorts its inputs by name, but passes them to its function as that declared."""
    if len(inputs) == 1:
        return list(inputs)
    names = {tensor.ref(): name for name, tensor in inputs.items()}
    for op in graph.get_operations():
        order = [names[tensor.ref()] for tensor in op.inputs if tensor.ref() in names]
        if op.type in CALLS and sorted(order) == sorted(inputs):
            return order
    return []
