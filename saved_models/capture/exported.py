"""A `jax.export.Exported` as a function of positional arguments that clients can send."""

import inspect
from collections.abc import Callable
from typing import Any

import jax

from jax2tf._base.dtypes import is_key, physical_shape, tensor_spec, to_tf
from jax2tf._base.errors import ConversionError


class ExportedCall:
    """Keyword arguments follow the positional ones, by name, and a key arrives as its words."""

    def __init__(self, exported: jax.export.Exported, has_params: bool) -> None:
        if "cpu" not in exported.platforms:
            raise ConversionError(
                f"the function was exported for {', '.join(exported.platforms)} alone, but save "
                f"verifies on the CPU. Export it with platforms={['cpu', *exported.platforms]}."
            )
        self.exported = exported
        args, self._keywords = jax.tree.unflatten(exported.in_tree, exported.in_avals)
        self._avals = (*args, *self._keywords.values())
        own = ["params"] if has_params else []
        inputs = [f"input_{index}" for index in range(len(args) - len(own))]
        self._names = [*own, *inputs, *self._keywords]
        provided = self._avals[len(own) :]
        # What clients provide, as pytrees for TensorFlow and as flat arrays for JAX.
        self.specs = jax.tree.map(tensor_spec, provided)
        self.avals = [
            jax.ShapeDtypeStruct(physical_shape(aval), to_tf(aval.dtype).as_numpy_dtype)
            for aval in jax.tree.leaves(provided)
        ]

    @property
    def function(self) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            args = jax.tree.map(_as_declared, self._avals, args)
            split = len(args) - len(self._keywords)
            return self.exported.call(*args[:split], **dict(zip(self._keywords, args[split:])))

        kind = inspect.Parameter.POSITIONAL_ONLY
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in self._names])
        vars(call)["__signature__"] = signature
        return call


def _as_declared(aval: Any, value: Any) -> Any:
    if is_key(aval.dtype) and not is_key(value.dtype):
        return jax.random.wrap_key_data(value, dtype=aval.dtype)
    return value
