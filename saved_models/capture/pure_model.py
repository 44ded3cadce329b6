"""Any callable, of any model library, as a pure function of its arrays."""

import collections
import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import tensorflow as tf
from jax.extend import core

from jax2tf._base.types import PyTree

from .closed_over import ClosedOver
from .library import Call, Convention, Found, libraries_in_use
from .object_graph import ObjectGraph, key_name
from .parameters import Parameter, is_array, name_of_path

type Values = dict[Parameter, jax.Array]

# Far from the small numbers that `jax.random.split` folds in to make a call's own keys.
_NEXT_CALL = 0x7F4A7C15
_CONTAINER_KEYS = (jax.tree_util.DictKey, jax.tree_util.SequenceKey)


class PureModel:
    """`apply(values, args)` gives the outputs, and the values of `parameters` after the call."""

    def __init__(self, fn: Any, params: PyTree) -> None:
        libraries = libraries_in_use()
        conventions = (library.convention(fn, params) for library in libraries)
        self.convention = next(filter(None, conventions), Convention(fn, params))
        self.may_take_one_example = self.convention.may_take_one_example
        self.per_example = False
        roots = fn, params = self.convention.fn, self.convention.params
        if not callable(fn):
            raise TypeError(f"fn must be callable, but it is a {type(fn).__name__}.")

        stateful = tuple(kind for library in libraries for kind in library.STATEFUL)
        self._is_stateful = lambda item: isinstance(item, stateful)
        self._objects = ObjectGraph(roots, lambda item: self._is_stateful(item) or is_array(item))
        given = set(map(id, self._leaves((getattr(fn, "__self__", None), *roots))))
        found = [
            Found(path, item, "given" if id(item) in given else "found")
            for path, item in self._objects.targets
        ]
        self._stores = [
            store
            for library in libraries
            for store in library.stores([f for f in found if isinstance(f.item, library.STATEFUL)])
        ]
        self._by_position = self._given_arrays(roots)
        self._seeds = {
            name: Parameter(f"rngs/{name}", key, id(key), False, "seed")
            for name, key in self.convention.seeds().items()
        }
        self.parameters = [
            *self._by_position.values(),
            *self._seeds.values(),
            *(parameter for store in self._stores for parameter in store.parameters),
        ]
        self.has_refs = any(isinstance(entry.item, jax.Ref) for entry in found)
        self.closed_over = ClosedOver(self.parameters, self._objects.targets)

    def the_other_way(self) -> PureModel:
        """This model mapped over the batch if it is not, and else unmapped."""
        twin = copy.copy(self)
        twin.per_example = not self.per_example
        return twin

    def apply(self, values: Values, args: Sequence[PyTree]) -> tuple[PyTree, Values]:
        call = Call(dict(values), self.per_example)
        with contextlib.ExitStack() as stack:
            for store in self._stores:
                stack.enter_context(store.lend(call))
            roots = self._objects.substitute(call.stand_ins)
            leaves, structure = jax.tree.flatten(roots, self._is_stateful)
            for position, parameter in self._by_position.items():
                leaves[position] = values[parameter]
            call.fn, call.params = jax.tree.unflatten(structure, leaves)
            _, call.given_params = jax.tree.unflatten(structure, leaves)
            keys = {name: values[seed] for name, seed in self._seeds.items()}
            call.outputs = self.convention.invoke(call, args, keys)
        arrays = {
            parameter: call.successors.get(id(values[parameter]), values[parameter])
            for parameter in self._by_position.values()
        }
        seeds = {s: jax.random.fold_in(values[s], _NEXT_CALL) for s in self._seeds.values()}
        return call.outputs, call.values | arrays | seeds

    def warnings(self, jaxpr: core.Jaxpr, written: Sequence[Parameter]) -> list[str]:
        return [text for store in self._stores for text in store.warnings(jaxpr, written)]

    def _leaves(self, tree: PyTree) -> list[Any]:
        return jax.tree.leaves(tree, self._is_stateful)

    def _given_arrays(self, roots: tuple[Any, PyTree]) -> dict[int, Parameter]:
        """The arrays of `params`, and of a module that is a pytree, by their places as leaves."""
        has_collections = isinstance(roots[1], Mapping) and "params" in roots[1]
        parameters = {}
        uses: collections.Counter[int] = collections.Counter()
        entries = jax.tree.leaves_with_path(roots, self._is_stateful)
        for position, ((_, *keys), leaf) in enumerate(entries):
            # A number in a module, such as a dropout rate, is a setting.
            is_weight = type(leaf) is float and all(isinstance(k, _CONTAINER_KEYS) for k in keys)
            if is_weight or is_array(leaf) or isinstance(leaf, tf.Variable | tf.Tensor):
                path = [key_name(key) for key in keys]
                trainable = path[:1] == ["params"] or not has_collections
                key = (id(leaf), uses[id(leaf)])
                parameters[position] = Parameter(name_of_path(path), leaf, key, trainable, "given")
                uses[id(leaf)] += 1
        return parameters
