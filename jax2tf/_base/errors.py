"""The errors that users can act on. The command line prints these without a traceback."""

import importlib
from types import ModuleType


class Error(Exception):
    """The base of jax2tf's own errors, whose messages give a cause and a remedy.

    A wrong argument is a plain `TypeError` or `ValueError`, and a graph that refuses its inputs as
    it runs raises `tf.errors.InvalidArgumentError`.

    Example:
      try:
          jax2tf.save("model", predict, inputs, params)
      except jax2tf.Error as error:
          sys.exit(f"not exported: {error}")
    """

    # AutoGraph keeps the type of an error in a tf.function only if it has this very constructor.
    __init__ = Exception.__init__


class ShapeError(Error, ValueError):
    """A value's shape does not fit its specification, or a function needs a size that is open.

    For example: input 'image' has shape (2, 8, 8, 4), but the model expects (batch, 8, 8, 3).
    """


class ConversionError(Error, NotImplementedError):
    """The program holds something that the chosen back end cannot express.

    For example, a `jax.pure_callback` in a SavedModel, or a primitive that has no plain ops with
    `backend="tf"`. The message names the line and the module path of each such equation.
    """


class VerificationError(Error):
    """An exported model does not give JAX's values, or the two could not be compared.

    The message names the first equation at which the two part. The export publishes nothing, so
    its path still holds the previous model.
    """


class ModelError(Error, ValueError):
    """A model on disk, or the place for one, cannot be used.

    For example, the folder to load holds no SavedModel, or the version to write exists already.
    """


class MissingExtraError(Error, ImportError):
    """An optional feature's packages are not installed."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs {error.name}, from the '{extra}' extra. "
            f'In a clone of jax2tf, run: pip install ".[{extra}]"'
        ) from None
