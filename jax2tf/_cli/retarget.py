"""Rewrite a SavedModel's XLA programs so that an older TensorFlow can run them.

It needs no source code, and also takes models written by jax.experimental.jax2tf.

  jax2tf retarget models/new models/for-2.15 --min_tf_version=2.15
"""

from functools import partial

from absl import flags as absl

from . import op_library
from .errors import check_target

ARGUMENTS = ("PATH", "DESTINATION")
FLAGS = (
    partial(
        absl.DEFINE_string,
        "min_tf_version",
        "2.18",
        "The oldest TensorFlow that must run the model.",
    ),
    op_library.FLAG,
)


def run(flags: absl.FlagValues, path: str, destination: str) -> None:
    from jax2tf.saved_models.retarget import retarget

    op_library.load(flags.op_library)
    check_target(flags.min_tf_version)
    print(retarget(path, destination, min_tf_version=flags.min_tf_version))
