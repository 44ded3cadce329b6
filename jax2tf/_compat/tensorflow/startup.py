"""Imports TensorFlow for a command: in silence, and without packages that it does not need."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator

# TensorFlow tries these imports and does without them if they fail.
_UNNEEDED = ("jax", "keras.src.optimizers")
_STDERR = 2


def import_tensorflow_alone() -> None:
    """Halves start-up time and memory, and lets a user's file still choose Keras's back end."""
    # TensorFlow would print each error that a command is about to explain.
    verbose = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "0"
    hidden = [name for name in _UNNEEDED if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        with contextlib.nullcontext() if verbose else _without_stderr():
            importlib.import_module("tensorflow")
    finally:
        for name in hidden:
            del sys.modules[name]


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """The libraries write notes on the CPU as they load, before they read the log level."""
    saved = os.dup(_STDERR)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)
        yield
    finally:
        os.dup2(saved, _STDERR)
        os.close(saved)
