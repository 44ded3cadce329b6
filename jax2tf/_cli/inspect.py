"""Show a SavedModel's signatures, weights and back end, and how to serve and query it."""

import json

from absl import flags as absl

from .._compat.tensorflow.startup import import_tensorflow_alone

ARGUMENTS = ("PATH",)


def define(flags: absl.FlagValues) -> None:
    absl.DEFINE_bool("json", False, "Print JSON, for scripts.", flag_values=flags)


def run(flags: absl.FlagValues, path: str) -> None:
    import_tensorflow_alone()
    from jax2tf.saved_models.store.folder import check_folder
    from jax2tf.saved_models.store.inspect import inspect

    check_folder(path, read_weights=True)
    summary = inspect(path)
    print(json.dumps(summary.to_json(), indent=2) if flags.json else summary)
