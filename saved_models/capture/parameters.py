"""One array of a model, with what decides its variable: a name, an identity and an origin."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jax2tf._base.dtypes import is_differentiable, is_key
from jax2tf._base.errors import ConversionError

# A `given` array is always saved. A `found` one is saved if the program touches it, and a `seed`
# if the outputs depend on it: layers draw keys that they never use, and that is no state.
type Origin = Literal["given", "found", "seed"]


@dataclasses.dataclass(eq=False)
class Parameter:
    """Parameters with equal keys are one variable."""

    name: str
    source: Any
    key: Hashable
    trainable: bool
    origin: Origin

    def __post_init__(self) -> None:
        self.trainable = self.trainable and is_differentiable(self.value.dtype)

    @functools.cached_property
    def value(self) -> np.ndarray:
        """The array as it is stored, in JAX's dtype, without a copy where possible."""
        array = np.asarray(as_stored(self.source))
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

    def restored(self, stored: jax.Array) -> jax.Array:
        """Undoes `as_stored`."""
        if _is_key_array(self.source):
            return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(self.source))
        return stored


def as_stored(value: Any) -> Any:
    """A PRNG key is stored as its words, and anything else as it is."""
    return jax.random.key_data(value) if _is_key_array(value) else value


def name_of_path(path: Sequence[object]) -> str:
    return "/".join(map(str, path)) or "params"


def is_array(item: object) -> bool:
    if isinstance(item, np.ndarray | np.generic):
        return item.dtype.kind not in "OSUMm"
    return isinstance(item, jax.Array) and not isinstance(item, jax.Ref)


def _is_key_array(value: object) -> bool:
    return isinstance(value, jax.Array) and is_key(value.dtype)
