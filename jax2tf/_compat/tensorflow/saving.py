"""What writing a SavedModel needs of TensorFlow's object tracking."""

import contextlib
import uuid
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import handle_data_util
from tensorflow.python.saved_model import save_context
from tensorflow.python.trackable.autotrackable import AutoTrackable

# Unlike a tf.Module, an AutoTrackable may have attributes called `variables` and `name`.
__all__ = [
    "AutoTrackable",
    "as_if_saving",
    "call_with_handles",
    "captured_resources",
    "scratch_copy",
]


def as_if_saving(options: tf.saved_model.SaveOptions) -> contextlib.AbstractContextManager[None]:
    """Functions traced in here come out as `tf.saved_model.save` would trace them."""
    return save_context.save_context(options)


def scratch_copy(variable: tf.Variable) -> tf.Tensor:
    """The handle of a temporary variable that starts with the value of `variable`."""
    # The loader adds a suffix to each name, so anonymous variables would all become one.
    handle = tf.raw_ops.VarHandleOp(
        dtype=variable.dtype, shape=variable.shape, shared_name=f"scratch_{uuid.uuid4().hex}"
    )
    handle_data_util.copy_handle_data(variable.handle, handle)
    tf.raw_ops.AssignVariableOp(resource=handle, value=variable.value())
    return handle


def call_with_handles(
    function: Any,
    args: Sequence[tf.Tensor],
    variables: Sequence[tf.Variable],
    handles: Sequence[tf.Tensor],
) -> Any:
    """Calls a concrete function with `handles` in place of those of the `variables` it captured."""
    others = {id(variable.handle): handle for variable, handle in zip(variables, handles)}
    captured = [others.get(id(tensor), tensor) for tensor in function.captured_inputs]
    return function._call_flat(list(args), captured)


def captured_resources(function: Any) -> list[Any]:
    """The variables and lookup tables that a concrete function uses."""
    parents = [getattr(tensor, "_parent_trackable", None) for tensor in function.captured_inputs]
    owners = [*function.variables, *(parent() for parent in parents if parent)]
    return list({id(owner): owner for owner in owners if owner is not None}.values())
