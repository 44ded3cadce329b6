"""The value of `--params`: a checkpoint, or what a reference names or loads."""

import functools
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ..._base.errors import ModelError
from .. import references
from ..errors import UsageError
from .files import as_path, read_npz, read_safetensors
from .orbax import read_orbax

_READERS = {".npz": read_npz, ".safetensors": read_safetensors}
_MAX_KEYS = 8


class Params(NamedTuple):
    tree: Any
    hint: str = ""  # for an error in the user's code, which may have expected another tree


def load(text: str, separator: str, key: str | None, numbers: str | None = None) -> Params:
    """The arguments are the values of `--params` and of the flags that shape its tree."""
    path = as_path("params", text)
    if path is None:
        tree = _picked(loaded(text), key)
        is_function = inspect.isfunction(tree)
        return Params(tree, f"{text} takes arguments, so it was not called." if is_function else "")
    advice = "--params_key picks a part of it"
    if path.is_dir():
        tree = read_orbax(path)
    elif read := _READERS.get(path.suffix.lower()):
        tree = read(path)
        if isinstance(tree, dict):
            tree = _nested(tree, separator, path)
            advice = f"--params_separator, now {separator!r}, nests its names, and {advice}"
    else:
        raise UsageError(
            f"--params reads an Orbax folder, .safetensors or .npz, but not {path}. For any other "
            "file, name a function that loads it, as in model.py:load_params."
        )
    tree = _with_number_keys(_picked(tree, key), numbers, path)
    if not jax.tree.leaves(tree):
        raise ModelError(f"{path} holds no arrays{f' under {key!r}' if key else ''}.")
    return Params(tree, f"params, from {path}, is {_described(tree)}. {advice}.")


def loaded(reference: str) -> Any:
    """The named object or, if that is a function without arguments, its result."""
    found = references.resolve(reference)
    # A callable that is a pytree, such as an Equinox module, is weights itself.
    is_function = inspect.isroutine(found) or isinstance(found, functools.partial)
    if not (is_function and jax.tree_util.all_leaves([found])):
        return found
    try:
        inspect.signature(found).bind()
    except TypeError:
        return found
    if (result := found()) is None:
        raise UsageError(f"{reference} was called to load the values, but it returned None.")
    return result


def _nested(flat: Mapping[str, Any], separator: str, path: Path) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name in sorted(flat):  # so an array comes before the names that it is a prefix of
        *groups, last = name.split(separator) if separator else [name]
        node = tree
        for depth, group in enumerate(groups, start=1):
            node = node.setdefault(group, {})
            if not isinstance(node, dict):
                raise UsageError(
                    f"{path} holds both '{separator.join(groups[:depth])}' and '{name}', which "
                    "cannot nest. Pass --params_separator='' to keep its names flat."
                )
        node[last] = flat[name]
    return tree


def _with_number_keys(tree: Any, numbers: str | None, path: Path) -> Any:
    """A file keeps every key as text. JAX sorts keys, so their type decides the order of a loop."""
    if isinstance(tree, list):
        return [_with_number_keys(item, numbers, path) for item in tree]
    if not isinstance(tree, dict):
        return tree
    tree = {key: _with_number_keys(value, numbers, path) for key, value in tree.items()}
    if numbers == "text" or not all(re.fullmatch("0|-?[1-9][0-9]*", str(key)) for key in tree):
        return tree
    if numbers == "integers":
        return {int(key): value for key, value in tree.items()}
    if sorted(tree) != sorted(tree, key=int):
        raise UsageError(
            f"{path} has {_described(tree)}, which JAX puts in another order if they were "
            "integers. Say which they were, with --params_numbers=integers or "
            "--params_numbers=text."
        )
    return tree


def _picked(tree: Any, key: str | None) -> Any:
    for part in filter(None, (key or "").split("/")):
        if isinstance(tree, list | tuple) and part in map(str, range(len(tree))):
            tree = tree[int(part)]
        elif isinstance(tree, Mapping) and part in tree:
            tree = tree[part]
        else:
            raise UsageError(f"--params_key={key}: there is no {part!r} in {_described(tree)}.")
    return tree


def _described(tree: Any) -> str:
    if isinstance(tree, Mapping):
        more = " and more" if len(tree) > _MAX_KEYS else ""
        return f"a dict with the keys {', '.join(map(repr, list(tree)[:_MAX_KEYS]))}{more}"
    if isinstance(tree, list | tuple):
        return f"a list of {len(tree)}"
    return f"one {type(tree).__name__}"
