"""A TensorFlow function of flat arguments of fixed types: the parameter of the primitive."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import tensorflow as tf

from jax2tf._base.dtypes import assertion, tensor_spec, to_jax
from jax2tf._base.graphs.effects import CHECKS, Kind, Summary
from jax2tf._base.graphs.random_ops import differs_in_xla
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import Shape, Tensors
from jax2tf._compat.tensorflow.tf_runtime import eager_executor

from ..transforms import hlo as _hlo
from .concrete import trace
from .narrowing import may_overflow, narrowed


class TfFunction:
    """`build` adds the function's ops to the current graph. All else is derived when needed.

    A `repeatable` function has no effects, even if it looks up tables or recalls Python results.
    One that `uses_tickets` keeps or recalls such results. `origin` is the user's own function.
    One that `extends` another returns that one's results first, and then some of fixed shapes.
    `resources` are the tables that a SavedModel must track in order to hold the function.
    """

    def __init__(
        self,
        name: str,
        build: Callable[..., Tensors],
        in_avals: Sequence[Any],
        out_shapes: Sequence[Shape] | None = None,
        *,
        repeatable: bool = False,
        extends: TfFunction | None = None,
        resources: Sequence[Any] = (),
        uses_tickets: bool = False,
        origin: TfFunction | None = None,
    ) -> None:
        self.name = name
        self.build = build
        self.in_avals = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in in_avals]
        self.out_shapes = out_shapes
        self.repeatable = repeatable
        self.extends = extends
        self.resources = resources
        self.uses_tickets = uses_tickets
        self._origin = origin
        self._derived: dict[Hashable, Any] = {}

    def __repr__(self) -> str:
        return self.name

    def variant(
        self,
        build: Callable[..., Tensors],
        in_avals: Sequence[Any],
        out_shapes: Sequence[Shape] | None = None,
        *,
        repeatable: bool = False,
        extends: TfFunction | None = None,
        uses_tickets: bool = False,
    ) -> TfFunction:
        return TfFunction(
            self.name,
            build,
            in_avals,
            out_shapes,
            repeatable=repeatable or self.repeatable,
            extends=extends,
            resources=self.resources,
            uses_tickets=uses_tickets or self.uses_tickets,
            origin=self.origin,
        )

    @property
    def origin(self) -> TfFunction:
        return self._origin or self

    def with_sizes(self, sizes: dict[str, int]) -> TfFunction:
        """The function for given values of its symbolic sizes."""
        size = Sizes(sizes).size
        avals = [jax.ShapeDtypeStruct(tuple(map(size, a.shape)), a.dtype) for a in self.in_avals]
        return self.variant(self.build, avals)

    def derive(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Makes each derived function once, so that JAX's caches recognize it."""
        if key not in self._derived:
            self._derived.setdefault(key, make())
        return self._derived[key]

    @functools.cached_property
    def concrete(self) -> Any:
        return trace(self.build, list(map(tensor_spec, self.in_avals)))

    @functools.cached_property
    def summary(self) -> Summary:
        return Summary.of(self.concrete)

    @functools.cached_property
    def out_dtypes(self) -> list[Any]:
        return [to_jax(tensor.dtype) for tensor in self.concrete.structured_outputs]

    @functools.cached_property
    def hlo(self) -> bytes | None:
        """The function as a StableHLO module, if XLA can compile it without any resource."""
        if self.concrete.captured_inputs or self.is_symbolic:
            return None
        return _hlo.compile_function(self.concrete, self.out_dtypes)

    @functools.cached_property
    def run(self) -> Callable[[Sequence[tf.Tensor]], Tensors]:
        """Runs the function on eager tensors."""
        return eager_executor(self.concrete)

    def emit(self, *tensors: tf.Tensor) -> Tensors:
        """Adds the function to the current graph, with results of JAX's types."""
        return list(map(narrowed, self.build(*tensors)))

    def emit_checked(
        self, tensors: Sequence[tf.Tensor], avals: Sequence[Any], sizes: Sizes
    ) -> Tensors:
        """`emit`, with a check on each call of the shapes that were declared or fitted to samples.

        `avals` are the results' types, and `sizes` has the values of their dimension variables.
        """
        results = self.emit(*tensors)
        is_derivative = self.repeatable and self.extends is None  # its shapes follow from others
        if is_derivative or not (self.is_symbolic or _has_symbolic_size(avals)):
            return results
        checks = []
        for result, aval in zip(results, avals, strict=True):
            if _has_symbolic_size([aval]) or not result.shape.is_fully_defined():
                found = tf.shape(result)
                fits = tf.reduce_all(tf.equal(found, sizes.shape(aval.shape)))
                message = f"call_tf: a result's shape is not {aval.shape}. Set output_shape_dtype."
                checks.append(assertion(fits, f"{message} It is", found))
        with tf.control_dependencies(checks):
            return list(map(tf.identity, results))

    @property
    def is_symbolic(self) -> bool:
        return _has_symbolic_size(self.in_avals)

    @functools.cached_property
    def needs_graph(self) -> bool:
        """Whether only TensorFlow's own kernels can run the function faithfully."""
        summary = self.summary
        unfaithful = any(op in CHECKS or differs_in_xla(op) for op in summary.op_types)
        if unfaithful or summary.kinds or summary.has_strings or self.may_overflow:
            return True
        return self.hlo is None or _hlo.has_dynamic_shapes(self.hlo)

    @property
    def may_overflow(self) -> bool:
        """Whether an integer result needs a check to become JAX's type, which HLO can't make."""
        return any(map(may_overflow, self.concrete.structured_outputs))

    @property
    def variables(self) -> list[tf.Variable]:
        return self.summary.variables

    @property
    def written(self) -> list[tf.Variable]:
        return self.summary.written

    @property
    def is_random(self) -> bool:
        return Kind.RANDOM in self.summary.kinds


def _has_symbolic_size(avals: Sequence[Any]) -> bool:
    return any(jax.export.is_symbolic_dim(size) for aval in avals for size in aval.shape)
