"""The errors that users can act on. The command line prints these without a traceback."""

import importlib
from types import ModuleType


class Error(Exception):
    """Base of every error that jax2tf raises on purpose."""

    # AutoGraph keeps the type of an error in a tf.function only if it has this very constructor.
    __init__ = Exception.__init__


class ShapeError(Error, ValueError):
    """A value's shape does not fit its specification."""


class ConversionError(Error, NotImplementedError):
    """The program holds something that the chosen back end cannot express."""


class VerificationError(Error):
    """An exported model does not give JAX's values."""


class ModelError(Error, ValueError):
    """A model on disk, or the place for one, cannot be used."""


class MissingExtraError(Error, ImportError):
    """An optional feature's packages are not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs {error.name}, from the '{extra}' extra. "
            f'In a clone of jax2tf, run: pip install ".[{extra}]"'
        ) from None
