"""Time each signature of a SavedModel, run as a server runs it but with no network.

The inputs are the model's first stored example, or ones if it has none.
"""

import dataclasses
import json

from absl import flags as absl

from .._compat.tensorflow.startup import import_tensorflow_alone

ARGUMENTS = ("PATH",)


def define(flags: absl.FlagValues) -> None:
    text = "Rows in each request. May be repeated. By default, the example's own."
    absl.DEFINE_multi_integer(
        "batch_size", None, text, lower_bound=1, upper_bound=1 << 20, flag_values=flags
    )
    absl.DEFINE_string("signature", None, "Time only this signature.", flag_values=flags)
    text = "How long to time each signature and batch size."
    absl.DEFINE_float("seconds", 2, text, lower_bound=0, upper_bound=3600, flag_values=flags)
    absl.DEFINE_bool("json", False, "Print JSON, for scripts.", flag_values=flags)


def run(flags: absl.FlagValues, path: str) -> None:
    import_tensorflow_alone()
    from jax2tf.saved_models.serving.timing import time_model

    timings = time_model(path, flags.signature, flags.batch_size or [None], flags.seconds)
    if flags.json:
        print(json.dumps([dataclasses.asdict(timing) for timing in timings], indent=2))
        return
    for timing in timings:
        print(timing, flush=True)
