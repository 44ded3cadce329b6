"""Finds the Python objects and files that arguments name."""

import importlib
import operator
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from .._base.errors import ModelError
from .errors import UsageError


def load_source(source: str) -> Any:
    """What `export` is to export: a `jax.export.Exported` from a file, or a named object."""
    path = Path(os.path.expanduser(source))
    if path.suffix == ".py" or (":" in source and not path.is_file()):
        return resolve(source)
    if not path.is_file():
        raise UsageError(f"{source} is neither a file nor a reference such as model.py:apply.")
    import jax

    serialized = bytearray(path.read_bytes())
    try:
        return jax.export.deserialize(serialized)
    except Exception as error:  # The format has no header, so other files fail in any way.
        raise ModelError(
            f"cannot read {source} as the bytes of jax.export.Exported.serialize(): {error}"
        ) from error


def resolve(reference: str) -> Any:
    """The object at `module:attribute` or `file.py:attribute`. The attribute may have dots."""
    place, _, attribute = reference.rpartition(":")
    if not (place and attribute):
        raise UsageError(f"{reference!r} should be module:attribute or file.py:attribute.")
    if place.endswith(".py"):
        module = _import_file(Path(os.path.expanduser(place)))
    else:
        module = _import(place, os.getcwd())
    try:
        return operator.attrgetter(attribute)(module)
    except AttributeError:
        raise UsageError(f"{place} has no attribute {attribute!r}.") from None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"there is no file {path}.")
    # Imported by name, so that it runs once however many arguments and neighbours refer to it.
    module = _import(path.stem, str(path.absolute().parent))
    if not path.samefile(getattr(module, "__file__", None) or os.devnull):
        raise UsageError(f"another module is already called {path.stem!r}. Rename {path}.")
    return module


def _import(name: str, folder: str) -> ModuleType:
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"there is no module {name!r} in {folder} or installed.") from None
