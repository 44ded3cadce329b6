"""TensorFlow's XLA ops, gradient tapes and saving state."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.mlir.stablehlo import stablehlo
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, record
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util, resource_variable_ops
from tensorflow.python.saved_model import save_context
from tensorflow.python.trackable import data_structures

from ..._base.types import Tensors

EagerTensor = ops.EagerTensor
ResourceVariable = resource_variable_ops.ResourceVariable
eager_shape = EagerTensor._shape_tuple  # many times faster than `tuple(tensor.shape)`
# What tf.Module puts around the dicts, lists and tuples that it is given.
TRACKING_WRAPPERS = (
    data_structures._DictWrapper,
    data_structures.ListWrapper,
    data_structures._TupleWrapper,
)


def untracked(wrapper: Any) -> Any:
    """The plain container inside one of TensorFlow's or Keras's tracking wrappers."""
    if hasattr(wrapper, "__wrapped__"):
        return wrapper.__wrapped__
    return list(wrapper) if isinstance(wrapper, list) else dict(wrapper)


def installed_versions() -> tuple[int, str]:
    """The newest XlaCallModule and StableHLO versions that this TensorFlow reads."""
    return xla.call_module_maximum_supported_version(), stablehlo.get_current_version()


def call_module(args: Sequence[tf.Tensor], **attributes: Any) -> Tensors:
    outputs = gen_xla_ops.xla_call_module(args, **attributes)
    return [] if outputs is None or isinstance(outputs, tf.Operation) else list(outputs)


def annotate_sharding(tensor: tf.Tensor, listed: bytes, compact: bytes) -> tf.Tensor:
    """Attaches a serialized OpSharding, in the form that each partitioner reads."""
    annotated = gen_xla_ops.xla_sharding(tensor, sharding=listed)
    for name, sharding in (("_XlaSharding", listed), ("_XlaShardingV2", compact)):
        annotated.op._set_attr(name, tf.compat.v1.AttrValue(s=sharding))
    return annotated


def split_across_devices(tensor: tf.Tensor, tiles: Any) -> tf.Tensor:
    from tensorflow.python.compiler.xla.experimental import xla_sharding

    if tiles is None:
        return xla_sharding.replicate(tensor, use_sharding_op=True)
    return xla_sharding.tile(tensor, tiles, use_sharding_op=True)


def read_eagerly(variable: tf.Variable) -> tf.Tensor:
    """What `tf.convert_to_tensor` gives for a plain variable, but faster."""
    resource_variable_ops.variable_accessed(variable)
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def eager_executor(function: Any) -> Callable[[Sequence[tf.Tensor]], Tensors]:
    """Runs a concrete function of flat eager tensors, skipping its argument checks and tapes."""
    name, count = function.name, len(function.outputs)

    def execute(args: Sequence[tf.Tensor]) -> Tensors:
        ctx = context.context()
        attributes = sum(ctx.function_call_options.as_attrs().items(), ())
        inputs = [*args, *function.captured_inputs]
        outputs = pywrap_tfe.TFE_Py_Execute(
            ctx._handle, ctx.device_name, name, inputs, attributes, count
        )
        return outputs or []

    return execute


def is_recording() -> bool:
    """Whether a GradientTape or a ForwardAccumulator is active."""
    return record.could_possibly_record()


def paused_recording() -> contextlib.AbstractContextManager[None]:
    return record.stop_recording()


def record_derivatives(
    outputs: Tensors, inputs: Tensors, backward: Callable[..., Any], forward: Callable[..., Any]
) -> None:
    record.record_operation("Jax2Tf", outputs, inputs, backward, forward)


def keep_with_graph(item: Any) -> None:
    """Keeps `item` alive for as long as the current graph, or a function around it, is."""
    graph = tf.compat.v1.get_default_graph()
    while True:
        graph._kept_for_jax2tf = (item, getattr(graph, "_kept_for_jax2tf", None))
        graph = getattr(graph, "outer_graph", None)
        if graph is None or not graph.building_function:
            return


def is_saving() -> bool:
    """Whether tf.saved_model.save is tracing."""
    return save_context.in_save_context()


def is_saving_gradients() -> bool:
    return is_saving() and bool(save_context.get_save_options().experimental_custom_gradients)


def is_in_saved_gradient() -> bool:
    """Whether a save is tracing a custom gradient, whose own gradient it will not keep."""
    return (
        is_saving() and getattr(tf.compat.v1.get_default_graph(), "name", "") == "internal_grad_fn"
    )


def is_compiling() -> bool:
    """Whether the graph being traced is under `jit_compile=True`."""
    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())
