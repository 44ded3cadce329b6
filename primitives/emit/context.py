"""What a rule can ask about the equation that it converts."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
import tensorflow as tf
from jax.extend import core

from jax2tf._base.sizes import Size, Sizes


class Declined(Exception):
    """Raised by a rule, with the reason, for a case that it cannot convert."""


class Emitter(Protocol):
    """The interpreter, as rules see it."""

    sizes: Sizes
    lite: bool
    portable: bool

    def call(self, jaxpr: Any, args: Sequence[tf.Tensor]) -> list[tf.Tensor]: ...


@dataclasses.dataclass(frozen=True)
class Context:
    emitter: Emitter
    primitive: core.Primitive | None
    in_avals: Sequence[Any]
    out_avals: Sequence[Any]
    constants: Mapping[int, np.ndarray]
    # The branches or loop bodies of a control-flow equation, as functions of tensors.
    bodies: Sequence[Callable[..., list[tf.Tensor]]] = ()

    @property
    def out_aval(self) -> Any:
        return self.out_avals[0]

    @property
    def lite(self) -> bool:
        """Whether the graph is for TFLite, which has fewer ops."""
        return self.emitter.lite

    @property
    def portable(self) -> bool:
        """Whether XLA or another runtime's converter may read the graph."""
        return self.emitter.portable

    def size(self, dim: Any) -> Size:
        return self.emitter.sizes.size(dim)

    def shape(self, dims: Sequence[Any]) -> list[int] | tf.Tensor:
        return self.emitter.sizes.shape(dims)

    def constant(self, index: int) -> np.ndarray | None:
        """An operand's value, if it is known at conversion."""
        return self.constants.get(index)

    def call(self, jaxpr: Any, *args: tf.Tensor) -> list[tf.Tensor]:
        return self.emitter.call(jaxpr, args)

    def lower(
        self, fn: Callable[..., Any], *args: tf.Tensor, avals: Sequence[Any] | None = None
    ) -> Any:
        """Converts a JAX function of `args`, whose types are `avals` or else the operands'."""
        jaxpr, result = trace(fn, self.in_avals if avals is None else avals)
        outputs = self.call(jaxpr, *args)
        return outputs if isinstance(result, list | tuple) else outputs[0]


def trace(fn: Callable[..., Any], avals: Sequence[Any]) -> tuple[core.Jaxpr, Any]:
    """The jaxpr of `fn` on unsharded arrays of these types, and the structure of its result."""
    specs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    # The user's default is already in the equations that it was meant for.
    with jax.default_matmul_precision(None):
        return jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*specs)
