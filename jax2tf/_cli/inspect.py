"""Show a SavedModel's signatures, weights and back end, and how to serve and query it."""

import dataclasses
import json
from functools import partial

from absl import flags as absl

from .._base.errors import ModelError
from . import op_library

ARGUMENTS = ("PATH",)
FLAGS = (
    partial(absl.DEFINE_bool, "json", False, "Print JSON, for scripts."),
    partial(absl.DEFINE_bool, "request", False, "Print only the body of a REST request to it."),
    op_library.FLAG,
)


def run(flags: absl.FlagValues, path: str) -> None:
    from jax2tf.saved_models.store.folder import check_folder, load_known_libraries
    from jax2tf.saved_models.store.inspect import inspect

    check_folder(path, read_weights=True)
    if flags.op_library:  # Without the flag, a model is described whatever this machine lacks.
        op_library.load(flags.op_library)
        load_known_libraries(path)
    report = dataclasses.replace(inspect(path), op_library_flags=flags.op_library)
    if not flags.request:
        print(json.dumps(report.to_json(), indent=2) if flags.json else report)
    elif report.request:
        print(report.request.body())
    else:
        raise ModelError(f"'{path}' takes no request that REST can carry. Use gRPC.")
