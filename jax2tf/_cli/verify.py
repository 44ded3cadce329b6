"""Check that a model still gives JAX's values, on this machine's TensorFlow.

It replays the examples that were stored when the model was saved, and does not use JAX.
"""

from absl import flags as absl

from .._compat.tensorflow.startup import import_tensorflow_alone

ARGUMENTS = ("PATH",)


def define(flags: absl.FlagValues) -> None:
    """This command has no flags of its own."""


def run(flags: absl.FlagValues, path: str) -> None:
    import_tensorflow_alone()
    from jax2tf.saved_models.verify.replay import verify

    print(verify(path))
