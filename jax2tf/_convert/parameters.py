"""A function's parameters, and how they are shown to TensorFlow."""

import annotationlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

Parameter = inspect.Parameter
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_ANY_ARGUMENTS = (
    Parameter("args", Parameter.VAR_POSITIONAL),
    Parameter("kwargs", Parameter.VAR_KEYWORD),
)
# tf.function passes every default explicitly, and a SavedModel stores it. JAX would trace a real
# default, and few can be stored, so this string stands in for each.
_OMITTED = "<default>"


def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    """The signature, even if an annotation names what is imported only for type checkers."""
    return inspect.signature(fn, annotation_format=annotationlib.Format.FORWARDREF)


class Parameters:
    def __init__(self, fn: Callable[..., Any]) -> None:
        try:
            declared = list(signature_of(fn).parameters.values())
        except TypeError, ValueError:  # some built-in functions have no signature
            declared = list(_ANY_ARGUMENTS)
        self.positional = [p.name for p in declared if p.kind in _POSITIONAL]
        self.signature = _shown(declared, is_exact=not _is_decorated(fn))

    def without_defaults(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call as it was before tf.function filled in the defaults."""
        count = next((index for index, arg in enumerate(args) if _is_omitted(arg)), len(args))
        named = dict(zip(self.positional[count:], args[count:])) | kwargs
        return args[:count], {name: arg for name, arg in named.items() if not _is_omitted(arg)}

    def leaf_names(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[str]:
        """How the function's author would refer to each leaf of `(args, kwargs)`."""
        names = [*self.positional, *(f"args[{i}]" for i in range(len(self.positional), len(args)))]
        return [
            name + jax.tree_util.keystr(path)
            for name, arg in [*zip(names, args), *sorted(kwargs.items(), key=lambda item: item[0])]
            for path, _ in jax.tree.leaves_with_path(arg)
        ]


def _is_omitted(value: Any) -> bool:
    return type(value) is str and value == _OMITTED


def _is_decorated(fn: Any) -> bool:
    """A decorator shows the signature of what it wraps, even if it adds or supplies arguments."""
    return hasattr(fn, "__wrapped__") or (hasattr(fn, "func") and _is_decorated(fn.func))


def _shown(declared: Sequence[Parameter], is_exact: bool) -> inspect.Signature:
    shown = []
    for p in declared:
        is_optional = p.default is not p.empty or not is_exact
        has_default = is_optional and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        shown.append(Parameter(p.name, p.kind, default=_OMITTED if has_default else p.empty))
    if not is_exact:
        kinds = {p.kind for p in declared}
        shown += [p.replace(name=f"other_{p.name}") for p in _ANY_ARGUMENTS if p.kind not in kinds]
    return inspect.Signature(sorted(shown, key=lambda p: p.kind))
