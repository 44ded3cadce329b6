"""A flat jaxpr as a differentiable function of tensors, on any back end."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from jax.extend import core

from jax2tf.primitives.ir import from_jaxpr
from jax2tf.primitives.ir.editor import remove_dead_nodes

from .._base.dtypes import assertion, tensor_spec
from .._base.errors import first_line
from .._base.sizes import Sizes
from .._base.types import Tensors
from .._compat.jax.high_level import expanded
from .._compat.tensorflow import tf_runtime
from .._xla import Shardings
from .derivatives import differentiable, jvp_jaxpr, vjp_jaxpr
from .emitter import ComputationOptions, Emitter, TraceSettings, concrete

type Tangent = tf.Tensor | tf.IndexedSlices | None
type Gradients = list[tf.Tensor | None]

BACKENDS = ("xla", "tf", "auto")
_NO_GRADIENT = (
    "The jax2tf-converted function does not support gradients. "
    "Use `with_gradient` parameter to enable gradients."
)
_NOT_SAVED = "The SavedModel does not hold a derivative of this order."
_LEFT_BEHIND = (
    "This copy of a graph does not hold the gradient of its converted JAX function. Save it with "
    "tf.saved_model.SaveOptions(experimental_custom_gradients=True)."
)
# Every saved derivative holds its own copy of the function's constants, and a graph ends at 2 GB.
_MAX_CONSTANT_BYTES_FOR_SECOND_ORDER = 2**26


class Computation:
    """Calling it gives the results with their derivatives; `emit` gives the bare ops.

    The first `fixed` arguments have no derivatives.
    """

    def __init__(
        self,
        jaxpr: core.Jaxpr,
        options: ComputationOptions,
        *,
        name: str = "main",
        shardings: Shardings | None = None,
        order: int = 0,
        fixed: int = 0,
    ) -> None:
        self.jaxpr = jaxpr
        self._options = options
        self._name = name
        self._shardings = shardings or Shardings.of(jaxpr)
        self._order = order  # how many times the user's function was differentiated to get this
        self._fixed = fixed
        self.varied_args = [index for index in differentiable(jaxpr.in_avals) if index >= fixed]
        self._varied_results = differentiable(jaxpr.out_avals)
        self._settings = TraceSettings.of(jaxpr)
        # The gradient that a frozen model carries is seldom run, and tuning it slows every save.
        emitter = functools.partial(
            Emitter, jaxpr, options, self._settings, name, self._shardings, tunes=not fixed
        )
        self._quiet, self._printing = emitter(prints=False), emitter(prints=True)

    def __call__(self, args: Sequence[tf.Tensor]) -> Tensors:
        args = list(args)
        is_eager = tf.executing_eagerly()
        if is_eager and not tf_runtime.is_recording():
            return self._emitter.execute(args)
        if not is_eager:
            args = [tf.identity(arg, f"jax2tf_arg_{index}") for index, arg in enumerate(args)]
        with tf_runtime.paused_recording():
            results = self._emitter.execute(args) if is_eager else self._emit_with_gradient(args)
        tf_runtime.record_derivatives(
            results,
            args,
            functools.partial(self._backward, None, args),
            functools.partial(self._forward, args),
        )
        return results if is_eager else [tf.identity(result, "jax2tf_out") for result in results]

    def emit(self, args: Sequence[tf.Tensor]) -> Tensors:
        """Adds the ops to the current graph, with no gradient and no guard against one."""
        return self._emitter.emit(args)

    @property
    def _emitter(self) -> Emitter:
        """A print needs Python, so a graph that is saved or compiled goes without it."""
        if not (self._options.prints and self._quiet.leaves_out_prints):
            return self._quiet
        if tf_runtime.is_saving() or tf_runtime.is_compiling():
            return self._quiet
        return self._printing

    def _emit_with_gradient(self, args: Tensors) -> Tensors:
        if not self._options.with_gradient and self._options.backend == "xla":
            return _prevent_gradient(self.emit(args), _NO_GRADIENT)
        if self._order and tf_runtime.is_in_saved_gradient():
            return _prevent_gradient(self.emit(args), _NOT_SAVED)
        return self.attach_gradient(
            self.emit(args), args[self._fixed :], lambda: args[: self._fixed]
        )

    def attach_gradient(
        self, results: Tensors, args: Tensors, fixed: Callable[[], Tensors]
    ) -> Tensors:
        """Gives JAX's gradient to `results`, however the graph computed them.

        `fixed` makes the leading arguments, within the gradient, and `args` are the others.
        """
        if not results:
            return results
        saved_vjp, emitter = self._vjp_for_saving(), self._emitter

        def backward(*cotangents: Tangent) -> Gradients:
            if (
                tf_runtime.is_saving()
            ):  # all that we see of a save of a graph that was traced before
                emitter.refuse_python("a SavedModel")
            return self._backward(saved_vjp, [*fixed(), *args], *cotangents)[self._fixed :]

        return _with_gradient(results, args, backward)

    @property
    def varies(self) -> bool:
        """Whether there is anything to differentiate."""
        return bool(self.varied_args and self._varied_results)

    def gradient_error(self) -> Exception | None:
        """What stands in the way of a gradient, if anything does."""
        if self.varies and isinstance(self._saved_vjp, Exception):
            return self._saved_vjp
        return None

    def gradient_reads(self, index: int) -> bool:
        """Whether the gradient needs that argument."""
        return index in self._read_by_gradient

    @functools.cached_property
    def _read_by_gradient(self) -> set[int]:
        try:
            with self._settings.applied():
                graph = from_jaxpr(expanded(self._vjp.jaxpr))
        except Exception:  # `_backward` will meet it again, and store it in the model
            return set()
        remove_dead_nodes(graph, set())
        readers = graph.readers()
        return {index for index, value in enumerate(graph.inputs) if readers[value]}

    @functools.cached_property
    def _saved_vjp(self) -> Any:
        """The gradient as a concrete function, or the error that tracing it raised."""
        try:
            return concrete(self._vjp, self._vjp.jaxpr)
        except Exception as error:  # `_backward` will meet it again, and store it in the model
            return error

    def _vjp_for_saving(self) -> Callable[[Tensors], Tensors] | None:
        """The gradient as a library function, so that a save keeps its gradient."""
        options = self._options
        if self._order or not (options.with_gradient and options.saves_second_order):
            return None
        if not (self.varies and tf_runtime.is_saving_gradients()):
            return None
        constant_bytes = sum(getattr(const, "nbytes", 0) for const in self.jaxpr.consts)
        if constant_bytes > _MAX_CONSTANT_BYTES_FOR_SECOND_ORDER or self.gradient_error():
            return None
        function = self._saved_vjp
        function.add_to_graph()
        return lambda args: function(*args)

    def _backward(
        self, vjp: Callable[[Tensors], Tensors] | None, args: Tensors, *cotangents: Tangent
    ) -> Gradients:
        if not self.varies:
            return [None] * len(args)
        with tf.name_scope("jax2tf_vjp"):
            try:
                self._require_gradient()
                dense = self._dense(args, cotangents, self.jaxpr.out_avals, self._varied_results)
                gradients = (vjp or self._vjp)([*args, *dense])
            except Exception as error:
                # A save traces every gradient, wanted or not.
                if not tf_runtime.is_saving():
                    raise
                gradients = _failing([args[index] for index in self.varied_args], error)
        return _placed(gradients, self.varied_args, len(args))

    def _forward(self, args: Tensors, *tangents: Tangent) -> Gradients:
        self._require_gradient()
        dense = self._dense(args, tangents, self.jaxpr.in_avals, self.varied_args)
        results = self._jvp([*args, *dense])
        return _placed(results, self._varied_results, len(self.jaxpr.out_avals))

    def _require_gradient(self) -> None:
        if not self._options.with_gradient:
            raise LookupError(f"Gradient explicitly disabled. Reason: {_NO_GRADIENT}")

    def _dense(
        self,
        args: Tensors,
        tangents: Sequence[Tangent],
        avals: Sequence[Any],
        varied: Sequence[int],
    ) -> Tensors:
        """The (co)tangents at the positions `varied`, as tensors of their full shapes."""

        def full(tangent: Tangent, aval: Any) -> tf.Tensor:
            if type(tangent) is tf_runtime.EagerTensor:
                return tangent
            spec = tensor_spec(aval)
            # It may be IndexedSlices. A loaded model passes a missing one with sizes of 1.
            tangent = tf.convert_to_tensor(0 if tangent is None else tangent, spec.dtype)
            if tangent.shape != spec.shape or not spec.shape.is_fully_defined():
                shape = Sizes.solve(self.jaxpr.in_avals, args).shape(aval.shape)
                tangent = tf.broadcast_to(tangent, shape)
                tangent.set_shape(spec.shape)
            return tangent

        return [full(tangents[index], avals[index]) for index in varied]

    @functools.cached_property
    def _vjp(self) -> Computation:
        return self._derivative("vjp", vjp_jaxpr, reverse=True)

    @functools.cached_property
    def _jvp(self) -> Computation:
        return self._derivative("jvp", jvp_jaxpr, reverse=False)

    def _derivative(
        self, kind: str, derive: Callable[..., core.Jaxpr], reverse: bool
    ) -> Computation:
        shardings = self._shardings
        if shardings is not None:
            given = tuple(shardings.arguments[index] for index in self.varied_args)
            found = tuple(shardings.results[index] for index in self._varied_results)
            if reverse:
                given, found = found, given
            shardings = Shardings((*shardings.arguments, *given), found)
        with self._settings.applied():
            return Computation(
                derive(self.jaxpr, self.varied_args),
                self._options,
                name=f"{self._name}_{kind}",
                shardings=shardings,
                order=self._order + 1,
                fixed=self._fixed,
            )


def _with_gradient(results: Tensors, args: Tensors, backward: Callable[..., Gradients]) -> Tensors:
    """Unlike PreventGradient, this leaves no op that ONNX's and TF.js's converters reject."""
    # TensorFlow never forgets a custom gradient, so it gets no more than a weak reference.
    tf_runtime.keep_with_graph(backward)
    reference = weakref.ref(backward)

    def gradient(*cotangents: Tangent) -> Gradients:
        if (function := reference()) is None:
            raise TypeError(_LEFT_BEHIND)
        return function(*cotangents)

    return list(tf.custom_gradient(lambda *_: (results, gradient))(*args))


def _prevent_gradient(results: Tensors, message: str) -> Tensors:
    return [tf.raw_ops.PreventGradient(input=result, message=message) for result in results]


def _placed(values: Tensors, positions: Sequence[int], count: int) -> Gradients:
    by_position = dict(zip(positions, values, strict=True))
    return [by_position.get(index) for index in range(count)]


def _failing(args: Tensors, error: Exception) -> Tensors:
    """Gradients that raise `error` when they are run."""
    message = f"this converted JAX function has no gradient: {first_line(error)}"
    with tf.control_dependencies([assertion(False, message)]):
        # XLA drops assertions, but it cannot make a number of this either.
        value = tf.strings.to_number(message, name="the_JAX_function_has_no_gradient")
        return [tf.fill(tf.shape(arg), tf.cast(value, arg.dtype)) for arg in args]
