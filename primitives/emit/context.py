"""What a rule can ask about the equation that it converts."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from jax.extend import core

from jax2tf._base.sizes import Size, Sizes
from jax2tf._base.types import PyTree, Tensors

from ..ir import Aval, Dim, trace
from ..ir.profiles import LITE, Profile


class Declined(Exception):
    """Raised by a rule, with the reason, for a case that it cannot convert.

    With `backend="auto"` the equation then runs in XLA. With `backend="tf"`, and for TFLite, the
    reason appears in a `ConversionError`, beside the line that made the equation.

    Example:
        ```python
        if x.dtype.is_complex:
            raise Declined("only real numbers shrink")
        ```
    """


@dataclasses.dataclass(frozen=True)
class Context:
    """The first argument of every rule: the equation's types, and ways to convert its parts.

    Attributes:
        in_avals: The shape and dtype of each operand. Sizes may be symbolic.
        out_avals: The same for each result.
        primitive: The equation's primitive; None for control flow and for our fused ops.
        target: What the runtime that the graph is for can do.

    Example:
        ```python
        @rule("my_flatten")
        def flatten(ctx, x):
            return tf.reshape(x, ctx.shape(ctx.out_aval.shape))
        ```
    """

    primitive: core.Primitive | None
    in_avals: Sequence[Aval]
    out_avals: Sequence[Aval]
    constants: Mapping[int, np.ndarray]
    # The branches or loop bodies of a control-flow equation, as functions of tensors.
    bodies: Sequence[Callable[..., Tensors]]
    target: Profile
    sizes: Sizes
    interpret: Callable[[core.Jaxpr, Sequence[tf.Tensor]], Tensors]

    @property
    def out_aval(self) -> Aval:
        """The shape and dtype of the first result."""
        return self.out_avals[0]

    @property
    def lite(self) -> bool:
        """Whether the graph is for TFLite, which has fewer ops."""
        return self.target is LITE

    @property
    def portable(self) -> bool:
        """Whether another runtime's converter may read the graph."""
        return not self.target.has_executor_ops

    def size(self, dim: Dim) -> Size:
        """One of JAX's sizes as an integer, or as an int32 tensor if it is known only later."""
        return self.sizes.size(dim)

    def shape(self, dims: Sequence[Dim]) -> list[int] | tf.Tensor:
        """Several sizes as a list of integers, or as one int32 tensor if one is symbolic."""
        return self.sizes.shape(dims)

    def constant(self, index: int) -> np.ndarray | None:
        """The value of the operand at this position if it is known at conversion, else None."""
        return self.constants.get(index)

    def call(self, jaxpr: core.Jaxpr, *args: tf.Tensor) -> Tensors:
        """Converts a closed jaxpr, such as a parameter of the primitive, applied to `args`."""
        return self.interpret(jaxpr, args)

    def lower(
        self, fn: Callable[..., Any], *args: tf.Tensor, avals: Sequence[Aval] | None = None
    ) -> PyTree[tf.Tensor]:
        """Converts a JAX function, so that a rule can be written in JAX.

        Args:
            fn: Takes an array for each of `args`, and returns one array or a sequence of them.
            *args: The tensors to apply it to.
            avals: Their types in JAX. By default, those of the equation's operands.

        Returns:
            A tensor, or a list of them if `fn` returns a sequence.

        Example:
            ```python
            @rule("my_softplus")
            def softplus(ctx, x):
                return ctx.lower(lambda x: jnp.logaddexp(x, 0), x)
            ```
        """
        jaxpr, result = trace(fn, self.in_avals if avals is None else avals)
        outputs = self.call(jaxpr, *args)
        return outputs if isinstance(result, list | tuple) else outputs[0]
