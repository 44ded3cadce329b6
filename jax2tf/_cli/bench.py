"""Time each signature of a SavedModel, run as a server runs it but with no network.

The inputs are the model's first stored example, or ones if it has none.
"""

import dataclasses
import json
from functools import partial

from absl import flags as absl

from . import op_library

ARGUMENTS = ("PATH",)
FLAGS = (
    partial(
        absl.DEFINE_multi_integer,
        "batch_size",
        None,
        "Rows in each request. May be repeated. By default, the example's own.",
        lower_bound=1,
        upper_bound=1 << 20,
    ),
    partial(absl.DEFINE_string, "signature", None, "Time only this signature."),
    partial(
        absl.DEFINE_float,
        "seconds",
        2,
        "How long to time each signature and batch size.",
        lower_bound=0,
        upper_bound=3600,
    ),
    partial(absl.DEFINE_bool, "json", False, "Print JSON, for scripts."),
    op_library.FLAG,
)


def run(flags: absl.FlagValues, path: str) -> None:
    from jax2tf.saved_models.runtime.timing import time_model

    op_library.load(flags.op_library)
    timings = time_model(path, flags.signature, flags.batch_size or [None], flags.seconds)
    if flags.json:
        print(json.dumps([dataclasses.asdict(timing) for timing in timings], indent=2))
        return
    for timing in timings:
        print(timing, flush=True)
