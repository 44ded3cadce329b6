"""Any callable as a pure function of its arrays, with each library's way of being called."""

import contextlib
import copy
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jax2tf._base.errors import ConversionError
from jax2tf._convert.parameters import signature_of

from . import parameters as stores
from .closed_over import ClosedOver
from .libraries.linen import LinenUpdates, same_layout
from .object_graph import Reach
from .parameters import Parameter, is_instance

# Far from the small numbers that `jax.random.split` folds in to make a call's own keys.
_NEXT_CALL = 0x7F4A7C15
_KERAS_UNNAMED = ("keras_tensor", "input_layer")


class PureModel:
    """`apply(values, args)` gives the outputs, and the values of `parameters` after the call."""

    def __init__(self, fn: Any, params: Any) -> None:
        self._fn, params = _normalized(fn, params)
        self._has_params = params is not None
        self.per_example = False
        self._reach = reach = Reach(
            (self._fn, params), lambda item: stores.is_stateful(item) or stores.is_array(item)
        )
        self._leaves = stores.Leaves(reach.roots)
        self._seeds = _seeds(self._fn)
        self._stores = _find_stores(reach, self._fn)
        self._groups = [
            self._leaves.parameters,
            list(self._seeds.values()),
            *(store.parameters for store in self._stores),
        ]
        self.parameters = [parameter for group in self._groups for parameter in group]
        self.closed_over = ClosedOver(self.parameters, reach.targets)

    @property
    def has_refs(self) -> bool:
        return any(isinstance(store, stores.Refs) for store in self._stores)

    @property
    def may_take_one_example(self) -> bool:
        """Equinox layers are written for one example, and leave the batch to `jax.vmap`."""
        is_module = is_instance(self._fn, "equinox", "Module")
        return is_module and (not self._has_params or stores.is_equinox_state(self._reach.roots[1]))

    def the_other_way(self) -> PureModel:
        """This model mapped over the batch if it is not, and else unmapped."""
        twin = copy.copy(self)
        twin.per_example = not self.per_example
        return twin

    def argument_names(self, count: int) -> list[str]:
        """The names of the `count` arguments that clients provide, as far as they are known."""
        fn, skipped = self._fn, int(self._has_params)
        if module := _linen_module(fn):
            method = _keywords(fn).get("method") or "__call__"
            fn = getattr(module, method) if isinstance(method, str) else method
            skipped = 0 if inspect.ismethod(fn) else 1
        elif stores.is_keras(fn):
            names = [tensor.name for tensor in getattr(fn, "inputs", ())]
            if len(names) == count and not any(name.startswith(_KERAS_UNNAMED) for name in names):
                return names
            fn = fn.call
        elif self.may_take_one_example:
            skipped = 0
        return positional_names(fn)[skipped:]

    def apply(self, values: Sequence[Any], args: Sequence[Any]) -> tuple[Any, list[Any]]:
        remaining = iter(values)
        leaves, keys, *lent = (list(itertools.islice(remaining, len(g))) for g in self._groups)
        replacements: dict[int, Any] = {}
        with contextlib.ExitStack() as stack:
            readers = [
                stack.enter_context(store.lend(arrays, replacements))
                for store, arrays in zip(self._stores, lent)
            ]
            fn, params = self._leaves.fill(self._reach.substitute(replacements), leaves)
            updates = LinenUpdates()
            with updates.watching():
                outputs = self._call(fn, params, args, dict(zip(self._seeds, keys)))
            outputs, params = self._take_state(outputs, params, updates)
            return outputs, [
                *self._leaves.read((fn, params)),
                *(jax.random.fold_in(key, _NEXT_CALL) for key in keys),
                *(value for read in readers for value in read()),
            ]

    def _call(self, fn: Any, params: Any, args: Sequence[Any], keys: dict[str, Any]) -> Any:
        if _linen_module(fn) and self._has_params:
            collections = _state_collections(params)
            if "mutable" in _keywords(fn) or not collections:
                return fn(params, *args, rngs=keys)
            outputs, state = fn(params, *args, rngs=keys, mutable=collections)
            # What `sow` appends to a collection is no state, and was not asked for as an output.
            captured = {name: tree for name, tree in state.items() if name not in params}
            return outputs, same_layout(state, params) | captured
        if self.may_take_one_example:
            return self._call_equinox(fn, [params] if self._has_params else [], args, keys)
        if is_instance(fn, "keras", "Layer") and not self._has_params:
            if len(getattr(fn, "inputs", ())) == len(args) > 1:
                args = [sys.modules["keras"].tree.pack_sequence_as(fn.input, list(args))]
            # As `predict` does. Left to their defaults, augmentation layers would run.
            return fn(*args, training=False)
        return fn(params, *args) if self._has_params else fn(*args)

    def _call_equinox(
        self, module: Any, state: list[Any], args: Sequence[Any], keys: dict[str, Any]
    ) -> Any:
        if "key" in positional_names(module)[: len(args) + len(state)]:
            keys = {}  # the client sends it

        def call(args: Sequence[Any], keys: dict[str, Any]) -> Any:
            return module(*args, *state, **keys)

        if not self.per_example:
            return call(args, keys)
        rows = jax.tree.leaves(args)[0].shape[0]
        keys = {name: jax.random.split(key, rows) for name, key in keys.items()}
        axis = next((layer.axis_name for layer in _equinox_layers(module, "BatchNorm")), "batch")
        return jax.vmap(call, out_axes=(0, None) if state else 0, axis_name=axis)(args, keys)

    def _take_state(self, outputs: Any, params: Any, updates: LinenUpdates) -> tuple[Any, Any]:
        """Linen and Equinox return new state beside the outputs. It is kept, and not sent."""
        if type(outputs) is not tuple or len(outputs) < 2:
            return outputs, params
        *rest, last = outputs
        remainder = rest[0] if len(rest) == 1 else tuple(rest)
        for store in self._stores:
            if isinstance(store, stores.EquinoxState) and store.is_successor(last):
                store.latest = last
                return remainder, params
        if not (isinstance(last, Mapping) and isinstance(params, Mapping) and len(rest) == 1):
            return outputs, params
        if _linen_module(self._fn):
            if not _returns_state(self._fn, params):
                return outputs, params
            kept = same_layout(last, params)
        elif not (kept := updates.successors(last, params)):
            return outputs, params
        others = {name: tree for name, tree in last.items() if name not in kept}
        return (remainder, others) if others else remainder, {**params, **kept}


def positional_names(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = signature_of(fn).parameters.values()
    except TypeError, ValueError:  # a builtin
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _normalized(fn: Any, params: Any) -> tuple[Any, Any]:
    """Reduces the ways to name a Linen model to one: its `apply`, with its variables as params."""
    if is_instance(fn, "flax.linen", "Module"):
        if params is None and fn.scope is not None:
            fn, params = fn.unbind()
        fn = fn.apply
    if _linen_module(fn) and params is None and getattr(fn, "args", ()):
        return functools.partial(fn.func, **fn.keywords), fn.args[0]
    if _linen_module(fn) and params is None:
        raise TypeError("a Linen model needs its variables. Pass the result of its init as params.")
    if is_instance(fn, "keras", "Layer") and not stores.is_keras(fn):
        raise ConversionError(
            "this Keras model does not run on JAX. Set KERAS_BACKEND=jax before importing Keras, "
            "or export it with model.export."
        )
    if not callable(fn):
        raise TypeError(f"fn must be callable, but it is a {type(fn).__name__}.")
    return fn, params


def _find_stores(reach: Reach, fn: Any) -> list[stores.Store]:
    roots = (getattr(fn, "__self__", None), *reach.roots)
    given = set(map(id, jax.tree.leaves(roots, is_leaf=stores.is_stateful)))

    def found(test: Callable[[Any], bool]) -> stores.Found:
        return [(path, item) for path, item in reach.targets if test(item)]

    result: list[stores.Store] = [
        stores.EquinoxState(path, state) for path, state in found(stores.is_equinox_state)
    ]
    if nodes := found(stores.is_nnx):
        result.append(stores.Nnx(nodes, given))
    if layers := found(stores.is_keras):
        result.append(stores.Keras(layers, given))
    if refs := found(lambda item: isinstance(item, jax.Ref)):
        result.append(stores.Refs(refs))
    return result


def _seeds(fn: Any) -> dict[str, Parameter]:
    """Linen and Equinox take keys from their caller, so the saved model keeps streams for them."""
    keys: dict[str, Any] = {}
    if _linen_module(fn):
        given = _keywords(fn).get("rngs")
        given = given if isinstance(given, Mapping) else {} if given is None else {"params": given}
        keys = {"params": jax.random.key(0), **given}  # Linen's stream of last resort
    elif is_instance(fn, "equinox", "Module"):
        key = signature_of(fn).parameters.get("key")
        drops = any(not layer.inference for layer in _equinox_layers(fn, "Dropout"))
        if key is not None and (drops or key.default is key.empty):
            keys = {"key": jax.random.key(0)}
    return {
        name: Parameter(f"rngs/{name}", key, id(key), False, "seed") for name, key in keys.items()
    }


def _linen_module(fn: Any) -> Any:
    """The module whose `apply` this is, perhaps under a partial."""
    method = fn.func if isinstance(fn, functools.partial) else fn
    module = getattr(method, "__self__", None)
    is_apply = is_instance(module, "flax.linen", "Module") and method.__name__ == "apply"
    return module if is_apply else None


def _keywords(fn: Any) -> dict[str, Any]:
    return fn.keywords if isinstance(fn, functools.partial) else {}


def _equinox_layers(module: Any, kind: str) -> list[Any]:
    is_layer = lambda item: is_instance(item, "equinox.nn", kind)
    return list(filter(is_layer, jax.tree.leaves(module, is_leaf=is_layer)))


def _state_collections(variables: Mapping[str, Any]) -> list[str]:
    return [name for name in variables if name != "params"]


def _returns_state(apply: Any, variables: Mapping[str, Any]) -> bool:
    """Whether a pair from Linen's `apply` is the outputs and the state, and not two outputs."""
    keywords = _keywords(apply)
    mutable = keywords.get("mutable", _state_collections(variables) or False)
    return mutable is not False or bool(keywords.get("capture_intermediates"))
