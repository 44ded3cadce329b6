"""Letting one graph use TensorFlow's own kernels where they run, and other ops under XLA."""

from collections.abc import Callable

import tensorflow as tf

from jax2tf._compat.tensorflow.grappler import pass_constants_into_branches

from .tensors import made_by


def compiled_flag() -> tf.Tensor:
    """0 where TensorFlow runs its CPU kernels. Under XLA, or on another device, it is 1."""
    return tf.raw_ops.DeviceIndex(device_names=["CPU"])


def unless_compiled(
    native: Callable[[], tf.Tensor], compiled: Callable[[], tf.Tensor]
) -> tf.Tensor:
    """XLA compiles both branches of an If, but only the chosen one of a Case."""
    result = tf.switch_case(compiled_flag(), [native, compiled])
    if made_by(result, "Identity"):  # of the Case, which neither eager code nor TensorFlow 1 has
        pass_constants_into_branches(result.op.inputs[0].op)
    return result
