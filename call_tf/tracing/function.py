"""A TensorFlow function of flat arguments of fixed types: the parameter of the primitive."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Concatenate

import jax
import numpy as np
import tensorflow as tf

from jax2tf._base.dtypes import assertion, tensor_spec, to_jax
from jax2tf._base.embedded import bind_refs
from jax2tf._base.graphs.effects import CHECKS, PYTHON_CALLS, Kind, Summary
from jax2tf._base.graphs.random_ops import differs_in_xla
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import Shape, Tensors
from jax2tf._compat.tensorflow.graphs import recording
from jax2tf._compat.tensorflow.tf_runtime import eager_executor

from ..types import Aval, Concrete
from .hlo import compile_function, has_dynamic_shapes
from .narrowing import may_overflow, narrowed


@dataclasses.dataclass(eq=False, repr=False)
class TfFunction:
    """A function that can add its ops to a graph. All else is derived from that when needed.

    Attributes:
      name: the name of the user's function, for errors.
      build: adds the function's ops to the current graph.
      in_avals: the types of its arguments.
      out_shapes: the shapes of its results, if they need not be inferred.
      repeatable: it has no effects, even if it looks up tables or recalls Python results.
      uses_tickets: it keeps or recalls such results.
      extends: a function whose results this one returns first. Its others have fixed shapes.
      resources: the tables that a SavedModel must track in order to hold the function.
      variant_of: the user's own function, unless this is that one.
    """

    name: str
    build: Callable[..., Tensors]
    in_avals: Sequence[Aval]
    out_shapes: Sequence[Shape] | None = None
    repeatable: bool = False
    uses_tickets: bool = False
    extends: TfFunction | None = None
    resources: Sequence[object] = ()
    variant_of: TfFunction | None = None
    derived: dict[Hashable, Any] = dataclasses.field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return self.name

    def variant(
        self,
        build: Callable[..., Tensors],
        in_avals: Sequence[Aval],
        out_shapes: Sequence[Shape] | None = None,
        *,
        repeatable: bool = False,
        extends: TfFunction | None = None,
        uses_tickets: bool = False,
    ) -> TfFunction:
        """Another form of the user's function, such as its gradient."""
        return dataclasses.replace(
            self,
            build=build,
            in_avals=in_avals,
            out_shapes=out_shapes,
            repeatable=repeatable or self.repeatable,
            uses_tickets=uses_tickets or self.uses_tickets,
            extends=extends,
            variant_of=self.origin,
        )

    @property
    def origin(self) -> TfFunction:
        """The user's own function."""
        return self.variant_of or self

    @functools.cached_property
    def concrete(self) -> Concrete:
        return trace(self.build, list(map(tensor_spec, self.in_avals)))

    @functools.cached_property
    def summary(self) -> Summary:
        return Summary.of(self.concrete)

    @functools.cached_property
    def out_dtypes(self) -> list[np.dtype]:
        return [to_jax(tensor.dtype) for tensor in self.concrete.structured_outputs]

    @functools.cached_property
    def hlo(self) -> bytes | None:
        """The function as a StableHLO module, if XLA can compile it without any resource."""
        if self.concrete.captured_inputs or self.is_symbolic:
            return None
        return compile_function(self.concrete, self.out_dtypes)

    @functools.cached_property
    def run(self) -> Callable[[Sequence[tf.Tensor]], Tensors]:
        """Runs the function on eager tensors."""
        return eager_executor(self.concrete)

    def emit(self, *tensors: tf.Tensor) -> Tensors:
        """Adds the function to the current graph, with results of JAX's types."""
        return list(map(narrowed, self.build(*tensors)))

    def emit_checked(
        self, tensors: Sequence[tf.Tensor], avals: Sequence[Aval], sizes: Sizes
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
        return self.hlo is None or has_dynamic_shapes(self.hlo)

    @property
    def may_overflow(self) -> bool:
        """Whether an integer result needs a check to become JAX's type, which HLO can't make."""
        return any(map(may_overflow, self.concrete.structured_outputs))

    @property
    def would_wrap_in_xla(self) -> bool:
        """Whether XLA would drop that check. It never compiles tables or Python code."""
        summary = self.summary
        is_for_host = Kind.TABLE_READ in summary.kinds or summary.op_types & set(PYTHON_CALLS)
        return self.may_overflow and not is_for_host

    @property
    def variables(self) -> list[tf.Variable]:
        return self.summary.variables

    @property
    def written(self) -> list[tf.Variable]:
        return self.summary.written

    @property
    def is_random(self) -> bool:
        return Kind.RANDOM in self.summary.kinds


def trace(fn: Callable[..., object], specs: Sequence[tf.TensorSpec]) -> Concrete:
    """The concrete function of `fn`, apart from any graph or jaxpr that is being built."""
    with tf.init_scope(), recording(), jax.core.eval_context(), bind_refs(None):
        return tf.function(lambda *args: fn(*args), autograph=False).get_concrete_function(*specs)


def derived[**P, T](
    make: Callable[Concatenate[TfFunction, P], T],
) -> Callable[Concatenate[TfFunction, P], T]:
    """Makes a thing once for each function, so that JAX's caches recognize it."""

    @functools.wraps(make)
    def cached(function: TfFunction, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = (make, args, *kwargs.items())
        if key not in function.derived:
            function.derived.setdefault(key, make(function, *args, **kwargs))
        return function.derived[key]

    return cached


def _has_symbolic_size(avals: Sequence[Aval]) -> bool:
    return any(jax.export.is_symbolic_dim(size) for aval in avals for size in aval.shape)
