"""Flax Linen. A module holds no arrays: its `apply` takes variables, and returns new state."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from flax import errors, linen

from jax2tf._base.types import PyTree
from jax2tf._convert import positional_names

from ..library import Call, Convention, Found, Keys, Store
from ..parameters import Parameter

type Collections = Mapping[str, PyTree]

STATEFUL = ()

_IMMUTABLE = (
    errors.ModifyScopeVariableError,
    errors.ScopeCollectionNotFound,
    errors.ScopeVariableNotFoundError,
)


def stores(found: Sequence[Found]) -> list[Store]:
    return [_ReturnedState()]  # any function may call an `apply`


def convention(fn: Any, params: PyTree) -> Convention | None:
    """Reduces the ways to name a model to one: its `apply`, with its variables as params."""
    if isinstance(fn, linen.Module):
        if params is None and fn.scope is not None:
            fn, params = fn.unbind()
        fn = fn.apply
    if _module(fn) is None:
        return None
    if params is not None:
        return _Apply(fn, params)
    if isinstance(fn, functools.partial) and fn.args:
        return _Apply(functools.partial(fn.func, **fn.keywords), fn.args[0])
    raise TypeError("a Linen model needs its variables. Pass the result of its init as params.")


class _Apply(Convention):
    _written: list[str] | None = None

    def seeds(self) -> Keys:
        given = _keywords(self.fn).get("rngs")
        if given is None:
            given = {}
        elif not isinstance(given, Mapping):
            given = {"params": given}
        return {"params": jax.random.key(0), **given}  # Linen's stream of last resort

    def argument_names(self, count: int) -> list[str]:
        method = _keywords(self.fn).get("method") or "__call__"
        if isinstance(method, str):
            method = getattr(_module(self.fn), method)
        names = positional_names(method)
        return names if inspect.ismethod(method) else names[1:]

    def invoke(self, call: Call, args: Sequence[PyTree], keys: Keys) -> PyTree:
        keywords, variables = _keywords(self.fn), call.params
        if "mutable" in keywords:
            mutable = keywords["mutable"]
        else:
            mutable = self._written_collections(call, args, keys) or False
        result = call.fn(variables, *args, rngs=keys, mutable=mutable)
        if mutable is False and not keywords.get("capture_intermediates"):
            return result
        outputs, state = result
        kept = {
            name: tree
            for name, tree in state.items()
            if name in variables and _leaves(tree).keys() == _leaves(variables[name]).keys()
        }
        if mutable and "mutable" not in keywords:
            # What `sow` appends to a collection is no state, and was not asked for as an output.
            state = {name: tree for name, tree in state.items() if name not in variables}
        return _keeping(call, outputs, state, kept)

    def _written_collections(self, call: Call, args: Sequence[PyTree], keys: Keys) -> list[str]:
        """Those that `apply` can't do without. A module may learn whenever others are mutable."""

        def runs_with(mutable: list[str]) -> bool:
            @jax.make_jaxpr
            def rehearse() -> None:
                call.fn(call.params, *args, rngs=keys, mutable=mutable or False)

            try:
                rehearse()
            except _IMMUTABLE:
                return False
            return True

        if self._written is None:
            written = [name for name in call.params if name != "params"]
            for name in list(written):
                if runs_with([other for other in written if other != name]):
                    written.remove(name)
            self._written = written
        return self._written


class _ReturnedState(Store):
    """Watches the `apply` calls in a function, to tell the state it returns from any other dict."""

    parameters: Sequence[Parameter] = ()

    @contextlib.contextmanager
    def lend(self, call: Call) -> Iterator[None]:
        before: dict[Any, dict[str, Any]] = {}  # for the scope of each `apply`, its mutable arrays

        def watch(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            scope = context.module.scope
            if scope is not None and scope.parent is None and scope not in before:
                before[scope] = _leaves(scope.mutable_variables())
            return method(*args, **kwargs)

        with linen.intercept_methods(watch):
            yield
        if _module(call.fn) or type(call.outputs) is not tuple or len(call.outputs) != 2:
            return
        outputs, state = call.outputs
        are_dicts = isinstance(state, Mapping) and isinstance(call.given_params, Mapping)
        if are_dicts and (kept := _successors(before, state, call.given_params)):
            call.outputs = _keeping(call, outputs, state, kept)


def _successors(
    before: Mapping[Any, dict[str, Any]], returned: Collections, given: Collections
) -> Collections:
    """The returned collections that are what `apply` made of those in `given`."""
    origins: dict[int, int] = {}
    for scope, old in before.items():
        for path, leaf in _leaves(scope.mutable_variables()).items():
            if path in old:
                origins[id(leaf)] = origins.get(id(old[path]), id(old[path]))

    def succeeds(new: PyTree, old: PyTree) -> bool:
        found = {path: origins.get(id(leaf)) for path, leaf in _leaves(new).items()}
        return bool(found) and found == {path: id(leaf) for path, leaf in _leaves(old).items()}

    return {
        name: tree
        for name, tree in returned.items()
        if name in given and succeeds(tree, given[name])
    }


def _keeping(call: Call, outputs: PyTree, returned: Collections, kept: Collections) -> PyTree:
    """Carries the `kept` collections to the next call. The other ones go with the outputs."""
    for name, tree in kept.items():
        old = _leaves(call.given_params[name])
        call.successors |= {id(old[path]): leaf for path, leaf in _leaves(tree).items()}
    others = {name: tree for name, tree in returned.items() if name not in kept}
    return (outputs, others) if others else outputs


def _module(fn: Any) -> linen.Module | None:
    """The module whose `apply` this is, perhaps under a partial."""
    method = fn.func if isinstance(fn, functools.partial) else fn
    module = getattr(method, "__self__", None)
    return module if isinstance(module, linen.Module) and method.__name__ == "apply" else None


def _keywords(fn: Callable[..., Any]) -> dict[str, Any]:
    return fn.keywords if isinstance(fn, functools.partial) else {}


def _leaves(tree: PyTree) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
