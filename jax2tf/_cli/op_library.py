"""The `--op_library` flag, which every command that reads a model has."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from absl import flags as absl

from .errors import UsageError, running_users_code
from .references import resolve

FLAG = partial(
    absl.DEFINE_multi_string,
    "op_library",
    [],
    "A .so file, or a Python module or file, that registers custom ops which the model uses. May "
    "be repeated. tensorflow-text needs no flag.",
)


def load(names: Iterable[str]) -> None:
    from jax2tf.saved_models.store.op_libraries import KNOWN_LIBRARIES

    known = {library.module: library for library in KNOWN_LIBRARIES}
    for name in names:
        if name in known:
            known[name].load()
        elif re.search(r"\.(so|dylib|dll)(\.\d+)*$", name):
            _load_file(Path(name).expanduser())
        elif name.endswith(".py") or all(part.isidentifier() for part in name.split(".")):
            with running_users_code():
                resolve(f"{name}:__name__")
        else:
            raise UsageError(f"--op_library={name} is neither a .so file nor a Python module.")


def _load_file(path: Path) -> None:
    import tensorflow as tf

    if not path.is_file():
        raise UsageError(f"--op_library={path}: there is no such file.")
    try:
        tf.load_op_library(str(path.absolute()))  # a bare name would be looked for elsewhere
    except tf.errors.OpError as error:
        raise UsageError(
            f"--op_library={path} does not load in TensorFlow {tf.__version__} "
            f"({error.message[-200:]}). Build it against this release."
        ) from error
