"""The places where models keep their arrays. Each can lend a model tracers in their stead.

No model library is imported here: if the user has not imported one, no model is from it.
"""

import collections
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, Protocol

import jax
import numpy as np
import tensorflow as tf

from jax2tf._base.dtypes import is_differentiable, is_key
from jax2tf._base.errors import ConversionError

from .object_graph import Path, key_name

type Found = Sequence[tuple[Path, Any]]
# A `given` array is always saved. A `found` one is saved if the program touches it, and a `seed`
# if the outputs depend on it: layers draw keys that they never use, and that is no state.
type Origin = Literal["given", "found", "seed"]


@dataclasses.dataclass(eq=False)
class Parameter:
    """One array of a model. Parameters with equal keys are one variable."""

    name: str
    source: Any
    key: Hashable
    trainable: bool
    origin: Origin

    def __post_init__(self) -> None:
        self.trainable = self.trainable and is_differentiable(self.value.dtype)

    @functools.cached_property
    def value(self) -> np.ndarray:
        """The array in JAX's dtype, without a copy where possible. A key gives its words."""
        array = np.asarray(self.stored(self.source))
        with np.errstate(over="ignore"):
            narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        if narrowed is not array and array.dtype.kind in "iu" and np.any(narrowed != array):
            raise ConversionError(
                f"weight '{self.name}' holds an integer that does not fit {narrowed.dtype}. "
                "To keep 64 bits, set jax_enable_x64 before saving."
            )
        return narrowed

    @property
    def spec(self) -> jax.ShapeDtypeStruct:
        weak = type(self.source) is float or getattr(self.source, "weak_type", False)
        return jax.ShapeDtypeStruct(self.value.shape, self.value.dtype, weak_type=weak)

    @staticmethod
    def stored(value: Any) -> Any:
        return jax.random.key_data(value) if _is_key_array(value) else value

    def restored(self, stored: Any) -> Any:
        if _is_key_array(self.source):
            return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(self.source))
        return stored


class Store(Protocol):
    parameters: list[Parameter]

    def lend(
        self, values: list[Any], replacements: dict[int, Any]
    ) -> contextlib.AbstractContextManager[Callable[[], list[Any]]]:
        """Adds stand-ins that hold `values`, and gives a function that reads them after a call."""


def is_instance(item: Any, module: str, *classes: str) -> bool:
    library = sys.modules.get(module)
    return any(isinstance(item, getattr(library, name, ())) for name in classes)


def is_array(item: Any) -> bool:
    if isinstance(item, np.ndarray | np.generic):
        return item.dtype.kind not in "OSUMm"
    return isinstance(item, jax.Array) and not isinstance(item, jax.Ref)


def is_nnx(item: Any) -> bool:
    return is_instance(item, "flax.nnx", "Module", "Rngs", "RngStream", "Variable")


def is_keras(item: Any) -> bool:
    return (
        is_instance(item, "keras", "Layer", "Variable")
        or is_instance(item, "keras.random", "SeedGenerator")
    ) and sys.modules["keras"].backend.backend() == "jax"


def is_equinox_state(item: Any) -> bool:
    return is_instance(item, "equinox.nn", "State")


def is_stateful(item: Any) -> bool:
    return is_nnx(item) or is_keras(item) or is_equinox_state(item) or isinstance(item, jax.Ref)


def _is_key_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and is_key(value.dtype)


class Leaves:
    """The arrays of the pytrees that the user passed: `params`, and a module such as Equinox's."""

    def __init__(self, trees: tuple[Any, ...]) -> None:
        entries, _ = jax.tree.flatten_with_path(trees, is_leaf=is_stateful)
        self.parameters: list[Parameter] = []
        self._positions: list[int] = []
        uses: collections.Counter[int] = collections.Counter()
        for position, ((_, *keys), leaf) in enumerate(entries):
            # A number in a module, such as a dropout rate, is a setting.
            in_dicts = all(isinstance(k, _CONTAINER_KEYS) for k in keys)
            if (
                is_array(leaf)
                or isinstance(leaf, tf.Variable | tf.Tensor)
                or (type(leaf) is float and in_dicts)
            ):
                path = [key_name(key) for key in keys]
                trainable = path[:1] == ["params"] or not _is_linen_variables(trees[-1])
                name, key = "/".join(path) or "params", (id(leaf), uses[id(leaf)])
                self.parameters.append(Parameter(name, leaf, key, trainable, "given"))
                self._positions.append(position)
                uses[id(leaf)] += 1

    def fill(self, trees: tuple[Any, ...], values: Sequence[Any]) -> tuple[Any, ...]:
        leaves, structure = jax.tree.flatten(trees, is_leaf=is_stateful)
        for position, value in zip(self._positions, values, strict=True):
            leaves[position] = value
        return jax.tree.unflatten(structure, leaves)

    def read(self, trees: tuple[Any, ...]) -> list[Any]:
        leaves = jax.tree.leaves(trees, is_leaf=is_stateful)
        return [leaves[position] for position in self._positions]


_CONTAINER_KEYS = (jax.tree_util.DictKey, jax.tree_util.SequenceKey)


def _is_linen_variables(tree: Any) -> bool:
    return isinstance(tree, collections.abc.Mapping) and "params" in tree


class Nnx:
    """All reachable NNX objects as one graph, so that what they share stays shared."""

    def __init__(self, found: Found, given: set[int]) -> None:
        self._nnx = nnx = sys.modules["flax.nnx"]
        self._nodes = [node for _, node in found]
        self._graph, state = nnx.split(self._nodes)
        self._structure = jax.tree.structure(state)
        self.parameters = []
        for (index, *path), variable in nnx.to_flat_state(state):
            prefix, node = found[index]
            name = "/".join(map(str, (*prefix, *path))) or "params"
            origin: Origin = "given" if id(node) in given else "found"
            origin = "seed" if isinstance(variable, nnx.RngState) else origin
            trainable = isinstance(variable, nnx.Param)
            for number, leaf in enumerate(jax.tree.leaves(variable)):
                key = (id(variable), number)
                self.parameters.append(Parameter(name, leaf, key, trainable, origin))
        self._state = state  # keeps the variables alive, and with them their ids

    @contextlib.contextmanager
    def lend(self, values: list[Any], replacements: dict[int, Any]) -> Iterator[Any]:
        nodes = self._nnx.merge(self._graph, jax.tree.unflatten(self._structure, values))
        replacements.update(zip(map(id, self._nodes), nodes))
        paths = [path for path, _ in self._nnx.to_flat_state(self._state)]

        def read() -> list[Any]:
            after = dict(self._nnx.to_flat_state(self._nnx.state(nodes)))  # `sow` may add more
            return jax.tree.leaves([after[path] for path in paths])

        yield read


class Keras:
    def __init__(self, found: Found, given: set[int]) -> None:
        self._keras = sys.modules["keras"]
        origins: dict[int, Origin] = {}
        variables = {}
        for _, item in found:
            if id(item) in given and not getattr(item, "built", True):
                raise ConversionError(
                    f"the Keras model '{item.name}' has no weights yet. Build it, or call it once."
                )
            for variable in getattr(item, "variables", None) or _own_variables(item):
                variables[id(variable)] = variable
                origins.setdefault(id(variable), "given" if id(item) in given else "found")
                if variable.name == "seed_generator_state":
                    origins[id(variable)] = "seed"
        self._variables = list(variables.values())
        self.parameters = [
            Parameter(v.path, v.value, id(v), v.trainable, origins[id(v)]) for v in self._variables
        ]

    @contextlib.contextmanager
    def lend(self, values: list[Any], replacements: dict[int, Any]) -> Iterator[Any]:
        with self._keras.StatelessScope(list(zip(self._variables, values))) as scope:
            yield lambda: [scope.get_current_value(variable) for variable in self._variables]


def _own_variables(item: Any) -> list[Any]:
    if is_instance(item, "keras.random", "SeedGenerator"):
        return [item.state]
    return [item] if is_instance(item, "keras", "Variable") else []


class EquinoxState:
    """An `equinox.nn.State`. A model returns its successor, which the caller puts in `latest`."""

    def __init__(self, path: Path, state: Any) -> None:
        self._state = self.latest = state
        self._structure: Any = jax.tree.structure(state)
        prefix = "/".join(path) or "state"
        self.parameters = [
            Parameter(f"{prefix}/{index}", leaf, (id(state), index), False, "found")
            for index, leaf in enumerate(jax.tree.leaves(state))
        ]

    def is_successor(self, item: Any) -> bool:
        return is_equinox_state(item) and self._structure == jax.tree.structure(item)

    @contextlib.contextmanager
    def lend(self, values: list[Any], replacements: dict[int, Any]) -> Iterator[Any]:
        replacements[id(self._state)] = self._structure.unflatten(values)
        self.latest = values
        yield lambda: jax.tree.leaves(self.latest)


class Refs:
    """JAX's own mutable arrays."""

    def __init__(self, found: Found) -> None:
        self._refs = [ref for _, ref in found]
        self.parameters = [
            Parameter("/".join(path) or "params", ref[...], id(ref), False, "found")
            for path, ref in found
        ]

    @contextlib.contextmanager
    def lend(self, values: list[Any], replacements: dict[int, Any]) -> Iterator[Any]:
        refs = [jax.new_ref(value) for value in values]
        replacements.update(zip(map(id, self._refs), refs))
        yield lambda: [ref[...] for ref in refs]
