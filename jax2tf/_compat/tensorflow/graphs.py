"""The private parts of TensorFlow that reading and copying a traced graph needs."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, tape
from tensorflow.python.framework import function_def_to_graph, ops, tensor_util
from tensorflow.python.ops import script_ops

from .grappler import PINNED

# A variable with this name belongs to its handle alone, and is freed with it.
ANONYMOUS = context.anonymous_name()
_DEFUN_GRAPHS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Lets gradient tapes work inside `tf.init_scope`, which stops all of a thread's tapes."""
    was_stopped = pywrap_tfe.TFE_Py_TapeSetIsStopped()
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        yield
    finally:
        if was_stopped:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


@contextlib.contextmanager
def resumed(recorder: tf.GradientTape, watched: Sequence[tf.Tensor]) -> Iterator[None]:
    """Records more on a persistent tape, its own gradients included, without a warning for that."""
    tape.push_tape(recorder._tape)
    try:
        recorder.watch(watched)
        yield
    finally:
        tape.pop_tape(recorder._tape)


def function_graph(op: tf.Operation, name: str) -> Any:
    """The graph of a function that one of the op's attributes names."""
    function = op.graph._get_function(name)
    if hasattr(function, "graph"):
        return function.graph
    if function not in _DEFUN_GRAPHS:  # TensorFlow 1's functions keep only their definitions
        with op.graph.as_default():
            _DEFUN_GRAPHS[function] = function_def_to_graph.function_def_to_graph(
                function.definition
            )
    return _DEFUN_GRAPHS[function]


def signature_inputs(signature: Any) -> dict[str, tf.Tensor]:
    """A loaded signature's inputs under their saved names. Its public side turns a.b into a_b."""
    return dict(zip(signature._arg_keywords, signature.inputs))


def copy_op(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """Adds the same op on other inputs to the current graph, without its placement."""
    graph = tf.compat.v1.get_default_graph()
    attrs = {
        name: value
        for name, value in op.node_def.attr.items()
        if not name.startswith("_") or name in ("_gradient_op_type", PINNED)
    }
    for value in attrs.values():
        for function in [value.func] if value.HasField("func") else value.list.func:
            graph._add_function_recursive(op.graph._get_function(function.name))
    if op.graph._is_function(op.type):
        graph._add_function_recursive(op.graph._get_function(op.type))
    name = op.name.lstrip("_")
    return graph._create_op_internal(op.type, list(inputs), name=name, attrs=attrs)


def constant_value(tensor: tf.Tensor) -> np.ndarray | None:
    """The value of a graph tensor that depends only on constants and known shapes."""
    return tensor_util.try_evaluate_constant(tensor)


def gradient_function(op: tf.Operation) -> Callable[..., Any] | None:
    try:
        return ops.get_gradient_function(op)
    except LookupError:
        return None


def set_gradient(op: tf.Operation, gradient: Callable[..., Any]) -> None:
    # tf.custom_gradient would put the closure, and so the graph, in a registry for ever.
    op._gradient_function = gradient


def adopt_gradient(op: tf.Operation) -> None:
    """Moves a `tf.custom_gradient` from that registry to its op, so that the graph can be freed."""
    if "_gradient_op_type" in op.node_def.attr:
        name = op.get_attr("_gradient_op_type").decode()
        if name.startswith("CustomGradient-") and name in ops.gradient_registry._registry:
            set_gradient(op, ops.get_gradient_function(op))
            del ops.gradient_registry._registry[name]


def has_own_gradient(op: tf.Operation) -> bool:
    return op._gradient_function is not None


def has_custom_gradient(op: tf.Operation) -> bool:
    return op.type == "IdentityN" and (
        has_own_gradient(op) or "_gradient_op_type" in op.node_def.attr
    )


def python_function(op: tf.Operation) -> Callable[..., list[tf.Tensor]]:
    """What a `tf.py_function` op runs, as a function from eager tensors to a list of them."""
    function = script_ops._py_funcs.get(op.get_attr("token").decode())
    return lambda *args: tf.nest.flatten(function._call(None, args))


def view(tensor: tf.Tensor) -> np.ndarray:
    """An eager tensor's memory. `tensor.numpy()` copies it."""
    array = tensor._numpy()
    if isinstance(array, np.generic) and array.dtype.isbuiltin == 1:  # a scalar comes as a copy
        return np.asarray(memoryview(tensor))
    return np.asarray(array)
