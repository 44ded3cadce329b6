"""A function's name and parameters, and how they are shown to TensorFlow."""

import annotationlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .._base.types import PyTree

_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)
# tf.function passes every default explicitly, and a SavedModel stores it. JAX would trace a real
# default, and few can be stored, so this string stands in for each.
_OMITTED = "<default>"


def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    """The signature, even if an annotation names what is imported only for type checkers."""
    try:
        return inspect.signature(fn, annotation_format=annotationlib.Format.FORWARDREF)
    except TypeError, ValueError:  # some built-in functions have none
        return _ANY_ARGUMENTS


def positional_names(fn: Callable[..., Any]) -> list[str]:
    parameters = signature_of(fn).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def name_of(fn: Callable[..., Any]) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)


class PythonSignature:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self.positional = positional_names(fn)
        self.shown = _shown(signature_of(fn), is_exact=not _is_decorated(fn))

    def without_defaults(
        self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
    ) -> tuple[tuple[PyTree, ...], dict[str, PyTree]]:
        """The call as it was before tf.function filled in the defaults."""
        count = next((index for index, arg in enumerate(args) if _is_omitted(arg)), len(args))
        named = dict(zip(self.positional[count:], args[count:])) | kwargs
        return args[:count], {name: arg for name, arg in named.items() if not _is_omitted(arg)}

    def leaf_names(self, args: Sequence[PyTree], kwargs: dict[str, PyTree]) -> list[str]:
        """How the function's author would refer to each leaf of `(args, kwargs)`."""
        names = [*self.positional, *(f"args[{i}]" for i in range(len(self.positional), len(args)))]
        return [
            name + jax.tree_util.keystr(path)
            for name, arg in [*zip(names, args), *sorted(kwargs.items(), key=lambda item: item[0])]
            for path, _ in jax.tree.leaves_with_path(arg)
        ]


def _is_omitted(value: object) -> bool:
    return type(value) is str and value == _OMITTED


def _is_decorated(fn: object) -> bool:
    """A decorator shows the signature of what it wraps, even if it adds or supplies arguments."""
    return hasattr(fn, "__wrapped__") or (hasattr(fn, "func") and _is_decorated(fn.func))


def _shown(declared: inspect.Signature, is_exact: bool) -> inspect.Signature:
    shown = []
    for p in declared.parameters.values():
        is_optional = p.default is not p.empty or not is_exact
        has_default = is_optional and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        shown.append(p.replace(default=_OMITTED if has_default else p.empty, annotation=p.empty))
    if not is_exact:
        kinds = {p.kind for p in shown}
        others = [p for p in _ANY_ARGUMENTS.parameters.values() if p.kind not in kinds]
        shown += [p.replace(name=f"other_{p.name}") for p in others]
    return inspect.Signature(sorted(shown, key=lambda p: p.kind))
