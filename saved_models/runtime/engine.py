"""What verification, `jax2tf bench` and the server ask of a runtime."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

import tensorflow as tf

from jax2tf._base.errors import Error
from jax2tf._base.types import NamedArrays

from ..store.folder import brief


class Engine(Protocol):
    """A loaded model. Any number of threads may call it at once."""

    def __call__(
        self, signature: str, inputs: NamedArrays, timeout: float | None = None
    ) -> NamedArrays:
        """Answers one request, with arrays that no later call changes.

        The caller has checked the names, dtypes and shapes of `inputs`. A runtime that can be
        interrupted gives up after `timeout` seconds.

        Raises:
          EngineError: the model refuses the request, or the runtime fails.
        """

    def is_quick(self, signature: str, inputs: NamedArrays) -> bool:
        """Whether the call will take less time than handing it to another thread would."""
        return False


class EngineError(Error):
    """A failure in a runtime. TensorFlow and gRPC share the numbers of `error_code`."""

    def __init__(self, message: str, error_code: int = tf.errors.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.error_code = error_code


@contextlib.contextmanager
def as_engine_errors() -> Iterator[None]:
    """For a runtime whose bindings raise Python's own errors."""
    try:
        yield
    except (RuntimeError, ValueError, TypeError) as error:
        raise EngineError(brief(error), tf.errors.UNKNOWN) from error
