"""The objects that a callable can reach, by name, and copies of it that reach other objects.

Closures, globals, partials, bound methods, pytrees and attributes are all followed, so that
`lambda x: model(x)` is as good as `model`.
"""

import collections
import contextlib
import copy
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

type Path = tuple[str, ...]

_LIBRARIES = {
    *sys.stdlib_module_names,
    *("jax", "jaxlib", "jax2tf", "numpy", "tensorflow", "flax", "equinox", "keras", "optax"),
} - {"__main__"}
_ATOMS = (str, bytes, int, float, type, types.ModuleType, types.NoneType)
# Anything longer is a data set or a vocabulary.
_MAX_ITEMS = 20_000


class _Parts(NamedTuple):
    """An object's children, each with a name or "", and how to build it from other children."""

    names: list[str]
    children: list[Any]
    rebuild: Callable[[list[Any]], Any] | None = None


class ObjectGraph:
    """Searches from `roots` for the objects that `is_target` accepts, and not beyond them."""

    def __init__(self, roots: tuple[Any, ...], is_target: Callable[[Any], bool]) -> None:
        self._roots = roots
        self.targets: list[tuple[Path, Any]] = []
        self._parts: dict[int, _Parts] = {}
        self._holders: dict[int, list[int]] = collections.defaultdict(list)
        pending: collections.deque[tuple[Path, Any]] = collections.deque(((), r) for r in roots)
        seen = {id(root) for root in roots}
        while pending:
            path, item = pending.popleft()
            if is_target(item):
                self.targets.append((path, item))
                continue
            self._parts[id(item)] = parts = _parts(item)
            for name, child in zip(parts.names, parts.children):
                if isinstance(child, _ATOMS):
                    continue
                self._holders[id(child)].append(id(item))
                if id(child) not in seen:
                    seen.add(id(child))
                    pending.append(((*path, name) if name else path, child))

    def substitute(self, replacements: Mapping[int, Any]) -> tuple[Any, ...]:
        """The roots, copied as far as needed to replace objects by id. Nothing is mutated."""
        affected: set[int] = set()
        pending = list(replacements)
        while pending:
            holders = set(self._holders[pending.pop()]) - affected
            affected |= holders
            pending += holders
        copies = dict(replacements)

        def visit(item: Any) -> Any:
            if id(item) in affected and id(item) not in copies:
                copies[id(item)] = item  # a cycle leads back to the original
                _, children, rebuild = self._parts[id(item)]
                if rebuild is not None:
                    copies[id(item)] = rebuild([visit(child) for child in children])
            return copies.get(id(item), item)

        return tuple(map(visit, self._roots))


def key_name(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)


def _parts(item: Any) -> _Parts:
    if isinstance(item, dict | list | tuple) and len(item) > _MAX_ITEMS:
        return _Parts([], [])
    if isinstance(item, types.FunctionType):
        return _function_parts(item)
    if isinstance(item, types.MethodType):
        return _Parts(["", ""], [item.__func__, item.__self__], lambda new: types.MethodType(*new))
    with contextlib.suppress(TypeError, ValueError):  # such as a dict whose keys have no order
        entries, tree = jax.tree.flatten_with_path(item, is_leaf=lambda child: child is not item)
        if not jax.tree_util.treedef_is_leaf(tree):
            names = [key_name(path[0]) for path, _ in entries]
            # Equinox's wrappers are pytrees that keep a function out of their leaves.
            hidden = getattr(item, "__wrapped__", None) if callable(item) else None
            children = [*(child for _, child in entries), hidden]
            return _Parts([*names, ""], children, lambda new: jax.tree.unflatten(tree, new[:-1]))
    if isinstance(item, functools.partial):
        return _partial_parts(item)
    attributes = getattr(item, "__dict__", {})
    if _is_library(type(item).__module__) and not isinstance(item, types.SimpleNamespace):
        wrapped = attributes.get("__wrapped__")  # a jitted function
        return _Parts([""], [wrapped])

    def rebuild(children: list[Any]) -> Any:
        twin = copy.copy(item)
        vars(twin).update(zip(attributes, children))
        return twin

    return _Parts(list(attributes), list(attributes.values()), rebuild)


def _partial_parts(partial: functools.partial[Any]) -> _Parts:
    count, keywords = len(partial.args), partial.keywords

    def rebuild(children: list[Any]) -> Any:
        named = dict(zip(keywords, children[1 + count :]))
        return functools.partial(children[0], *children[1 : 1 + count], **named)

    names = ["", *(f"arg_{index}" if count > 1 else "" for index in range(count)), *keywords]
    return _Parts(names, [partial.func, *partial.args, *keywords.values()], rebuild)


def _function_parts(fn: types.FunctionType) -> _Parts:
    code, is_library = fn.__code__, _is_library(fn.__globals__.get("__name__", ""))
    cells = dict(zip(code.co_freevars, fn.__closure__ or ()))
    free = {name: cell.cell_contents for name, cell in cells.items() if cell != types.CellType()}
    used = () if is_library else _names_used(code)
    shared = {name: fn.__globals__[name] for name in used if name in fn.__globals__}
    values = fn.__defaults__ or ()
    defaults = dict(zip(code.co_varnames[code.co_argcount - len(values) :], values))
    groups = (free, shared, defaults, fn.__kwdefaults__ or {})

    def rebuild(children: list[Any]) -> Any:
        new = iter(children)
        free, shared, defaults, keywords = ({name: next(new) for name in g} for g in groups)
        closure = tuple(types.CellType(free[n]) if n in free else c for n, c in cells.items())
        twin = types.FunctionType(
            code, fn.__globals__ | shared, fn.__name__, tuple(defaults.values()), closure
        )
        twin.__kwdefaults__ = keywords
        return twin

    # What `jax.vmap` calls the function that it wraps is no name for the user's weights.
    names = ["" if is_library else name for group in groups for name in group]
    return _Parts(names, [value for group in groups for value in group.values()], rebuild)


def _names_used(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_used(constant)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES
