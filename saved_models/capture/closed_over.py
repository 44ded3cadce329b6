"""Telling which of a jaxpr's constants are weights that the function closes over."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax2tf._base.dtypes import is_differentiable

from .object_graph import Path
from .parameters import Parameter, as_stored, is_array, name_of_path

# Up to here, indices and nameless constants are of more use to the rules as constants.
_FEW_ELEMENTS = 16
_NAMELESS = "constant"


def buffer_key(array: np.ndarray) -> Hashable:
    """Equal for views of the same elements, as long as both are alive."""
    return array.ctypes.data, array.shape, array.strides, array.dtype


@dataclasses.dataclass(frozen=True)
class Use:
    """A constant that is a parameter, or NumPy's `.T` of one."""

    parameter: Parameter
    transposed: bool = False

    def constant(self, stored: jax.Array) -> jax.Array:
        return self.parameter.restored(stored.T if self.transposed else stored)


class ClosedOver:
    """Tells which of the arrays that the function can reach a constant came from."""

    def __init__(self, given: Sequence[Parameter], reachable: Sequence[tuple[Path, Any]]) -> None:
        # Next to a model or `params`, as for `jax.grad`, a closed-over array is not for training.
        self._trainable = not any(p.trainable and p.origin == "given" for p in given)
        self._known = {buffer_key(parameter.value): parameter for parameter in reversed(given)}
        arrays = [(path, item) for path, item in reachable if is_array(item) and item.ndim]
        self._by_id = {id(item): path for path, item in arrays}
        self._by_buffer = {
            buffer_key(item): (path, item) for path, item in arrays if isinstance(item, np.ndarray)
        }
        self._found: dict[int, Parameter] = {}

    def identify(self, constants: Sequence[Any]) -> dict[int, Use]:
        """The constants that deserve a variable, by id."""
        uses: dict[int, Use] = {}
        for constant in constants:
            if id(constant) not in uses and (use := self._identify(constant, uses)):
                uses[id(constant)] = use
        nameless = [use.parameter for use in uses.values() if use.parameter.name == _NAMELESS]
        if len(nameless) < len(uses):
            # Beside weights that have names, these are tables or masks that the function computed.
            for parameter in nameless:
                parameter.trainable = False
        return uses

    def _identify(self, constant: Any, uses: Mapping[int, Use]) -> Use | None:
        array = np.asarray(as_stored(constant))
        is_few = array.size <= _FEW_ELEMENTS
        if is_few and not (array.ndim and is_differentiable(array.dtype)):
            return None
        for transposed, view in ((False, array), (True, array.T)):
            if known := self._known.get(buffer_key(view)):
                return Use(known, transposed)
            if entry := self._by_buffer.get(buffer_key(view)):
                return Use(self._parameter(*entry), transposed)
        if id(constant) in self._by_id:
            return Use(self._parameter(self._by_id[id(constant)], constant))
        # JAX copies a NumPy array when it narrows its dtype.
        equal = [entry for entry in self._by_buffer.values() if _is_copy(array, entry[1])]
        taken = {id(use.parameter.source) for use in uses.values()}
        if equal:
            return Use(self._parameter(*min(equal, key=lambda entry: id(entry[1]) in taken)))
        if is_few:
            return None
        return Use(Parameter(_NAMELESS, constant, buffer_key(array), self._trainable, "found"))

    def _parameter(self, path: Path, array: Any) -> Parameter:
        if id(array) not in self._found:
            trainable = self._trainable and "batch_stats" not in path
            key = (id(array), 0)
            self._found[id(array)] = Parameter(name_of_path(path), array, key, trainable, "found")
        return self._found[id(array)]


def _is_copy(array: np.ndarray, original: np.ndarray) -> bool:
    return (
        array.shape == original.shape
        and array.dtype == jax.dtypes.canonicalize_dtype(original.dtype)
        and np.array_equal(array.flat[:16], original.flat[:16].astype(array.dtype))
        and np.array_equal(array, original.astype(array.dtype, copy=False))
    )
