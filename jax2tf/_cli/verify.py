"""Check that a model still gives JAX's values, on this machine's TensorFlow.

It replays the examples that were stored when the model was saved, and does not use JAX.
"""

from absl import flags as absl

from . import op_library

ARGUMENTS = ("PATH",)
FLAGS = (op_library.FLAG,)


def run(flags: absl.FlagValues, path: str) -> None:
    from jax2tf.saved_models.verify.replay import verify

    op_library.load(flags.op_library)
    print(verify(path))
