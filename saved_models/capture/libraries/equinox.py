"""Equinox. A module is a pytree, written for one example, that takes and returns its state."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax

from jax2tf._base.errors import ConversionError
from jax2tf._base.types import PyTree
from jax2tf._convert import positional_names, signature_of

from ..library import Call, Convention, Found, Keys, Store
from ..parameters import Parameter, name_of_path

STATEFUL = (eqx.nn.State,)


def stores(found: Sequence[Found]) -> list[Store]:
    return [_States(found)] if found else []


def convention(fn: Any, params: PyTree) -> Convention | None:
    if isinstance(fn, eqx.Module) and callable(fn) and isinstance(params, eqx.nn.State | None):
        return _Module(fn, params)
    return None


class _Module(Convention):
    may_take_one_example = True

    def seeds(self) -> Keys:
        key = signature_of(self.fn).parameters.get("key")
        drops = any(not layer.inference for layer in _layers(self.fn, eqx.nn.Dropout))
        if key is not None and (drops or key.default is key.empty):
            return {"key": jax.random.key(0)}
        return {}

    def argument_names(self, count: int) -> list[str]:
        return positional_names(self.fn)

    def invoke(self, call: Call, args: Sequence[PyTree], keys: Keys) -> PyTree:
        state = [] if self.params is None else [call.params]
        if "key" in positional_names(self.fn)[: len(args) + len(state)]:
            keys = {}  # the client sends it

        def run(args: Sequence[PyTree], keys: Keys) -> PyTree:
            return call.fn(*args, *state, **keys)

        if not call.per_example:
            return run(args, keys)
        rows = jax.tree.leaves(args)[0].shape[0]
        keys = {name: jax.random.split(key, rows) for name, key in keys.items()}
        axis = next((layer.axis_name for layer in _layers(self.fn, eqx.nn.BatchNorm)), "batch")
        return jax.vmap(run, out_axes=(0, None) if state else 0, axis_name=axis)(args, keys)


class _States(Store):
    """A successor of a state that comes after the outputs is kept, and not sent."""

    def __init__(self, found: Sequence[Found]) -> None:
        self._states = [(entry.item, _parameters(entry)) for entry in found]
        self.parameters = [parameter for _, own in self._states for parameter in own]

    @contextlib.contextmanager
    def lend(self, call: Call) -> Iterator[None]:
        structure: Any = jax.tree.structure
        for state, own in self._states:
            values = [call.values[parameter] for parameter in own]
            call.stand_ins[id(state)] = jax.tree.unflatten(structure(state), values)
        yield
        if type(call.outputs) is not tuple or len(call.outputs) < 2:
            return
        *outputs, last = call.outputs
        alike = [own for state, own in self._states if structure(state) == structure(last)]
        if len(alike) > 1:
            raise ConversionError(
                f"fn returns an eqx.nn.State, but it reaches {len(alike)} of that structure, and "
                "any of them may be the one that it succeeds. Keep only one within its reach, or "
                "hold the state in a jax.Ref."
            )
        if alike:
            call.values.update(zip(alike[0], jax.tree.leaves(last)))
            call.outputs = outputs[0] if len(outputs) == 1 else tuple(outputs)


def _parameters(found: Found) -> list[Parameter]:
    prefix = name_of_path(found.path or ["state"])
    return [
        Parameter(f"{prefix}/{index}", leaf, (id(found.item), index), False, "found")
        for index, leaf in enumerate(jax.tree.leaves(found.item))
    ]


def _layers[Layer](module: PyTree, kind: type[Layer]) -> list[Layer]:
    leaves = jax.tree.leaves(module, is_leaf=lambda item: isinstance(item, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]
