"""Telling the state that a Linen model returned from any other dict."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax


class LinenUpdates:
    """Watches the `apply` calls inside a function, to learn which array succeeds which."""

    def __init__(self) -> None:
        self._applied: dict[int, tuple[Any, dict[Any, Any]]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        linen = sys.modules.get("flax.linen")
        with linen.intercept_methods(self._intercept) if linen else contextlib.nullcontext():
            yield

    def _intercept(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        scope = context.module.scope
        if scope is not None and scope.parent is None and id(scope) not in self._applied:
            self._applied[id(scope)] = scope, _leaves(scope.mutable_variables())
        return method(*args, **kwargs)

    def successors(self, returned: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """The returned collections that are what `apply` made of those in `given`."""
        origins: dict[int, int] = {}
        for scope, before in self._applied.values():
            for path, leaf in _leaves(scope.mutable_variables()).items():
                if path in before:
                    origins[id(leaf)] = origins.get(id(before[path]), id(before[path]))

        def succeeds(new: Any, old: Any) -> bool:
            found = {path: origins.get(id(leaf)) for path, leaf in _leaves(new).items()}
            return bool(found) and found == {path: id(leaf) for path, leaf in _leaves(old).items()}

        return {
            name: tree
            for name, tree in returned.items()
            if name in given and succeeds(tree, given[name])
        }


def same_layout(returned: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Of the collections that `apply` itself returned, those that can replace the given ones."""
    return {
        name: tree
        for name, tree in returned.items()
        if name in given and _leaves(tree).keys() == _leaves(given[name]).keys()
    }


def _leaves(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
