"""Calling a SavedModel as a server would. Nothing here imports JAX."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.harness import Call, timed


def input_name(index: int) -> str:
    return f"input_{index}"


class Loaded:
    """A SavedModel whose signature has inputs named by `input_name`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._model = tf.saved_model.load(str(path))

    @functools.cached_property
    def without_xla(self) -> Loaded:
        """A second copy, which answers as it does where the probe for XLA has failed."""
        if not hasattr(self._model, "xla_works"):
            return self
        copy = Loaded(self._path)
        copy._model.xla_works.assign(False)
        return copy

    def bind(self, inputs: Sequence[np.ndarray]) -> Call:
        signature = self._model.signatures["serving_default"]
        tensors = {input_name(index): tf.constant(array) for index, array in enumerate(inputs)}
        return lambda: {name: output.numpy() for name, output in signature(**tensors).items()}


def first_answer(path: Path, inputs: Sequence[np.ndarray]) -> tuple[float, Any]:
    """The seconds from an idle TensorFlow to the model's first answer, and that answer."""
    tf.constant(0)  # Starts the runtime, which costs every model the same.

    def load_and_ask() -> Any:
        model = Loaded(path)
        return model.bind(inputs)()

    return timed(load_and_ask)
