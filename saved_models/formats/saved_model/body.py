"""Emitting one signature: as plain ops, as an XLA program, or as both."""

import functools
from collections.abc import Callable, Hashable, Sequence

import tensorflow as tf
from jax.extend import core

from jax2tf._base.dtypes import is_narrower_than_a_byte, physical_shape, tensor_spec, to_tf
from jax2tf._base.errors import ConversionError, first_line
from jax2tf._base.graphs.walk import walk
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import PyTree, Tensors
from jax2tf._compat.jax.jaxprs import dimension_variables
from jax2tf._convert import Computation, ComputationOptions
from jax2tf._xla import Module, call_region
from jax2tf.primitives.ir import profiles
from jax2tf.primitives.program import Program, Weight, XlaProgram

from ...capture.traced_signature import TracedSignature
from ...store.folder import XLA_OP
from ...store.metadata import XlaFormMetadata
from ...verify.examples import batched_inputs
from ...verify.rows.proof import mixing_in_program, padded
from . import xla_shapes
from .gradients import InputGradient
from .probe import XlaProbe
from .settings import SaveSettings
from .state import Concrete, transaction
from .variables import Variables
from .xla_form import XlaForm, warming
from .xla_shapes import Shape, XlaShapes


class _NeedsXla(Exception):
    """The plain ops would not do without XLA, and one program for the whole is faster."""


class Body:
    """Emits one signature.

    Attributes:
      weights: what its JAX program reads, folded or not.
      xla_form, rehearsal: what its XLA form serves and the probe's function for it, if it has one.
      is_whole_program: whether it is one XLA program, because some equations have no plain form.
    """

    def __init__(
        self,
        function: TracedSignature,
        settings: SaveSettings,
        unfrozen: set[Hashable],
        profile: profiles.Profile,
    ) -> None:
        self.function, self._settings = function, settings
        traced = function.traced
        weights = [Weight(p.name, p.value, p.key) for p in traced.parameters]
        self._program: Program | None = None
        folded_keys = {}
        if settings.trainable or settings.backend == "xla":
            options = ComputationOptions(settings.backend, settings.target, prints=False)
            with function.dtypes():
                self._computation = Computation(traced.jaxpr, options)
        else:
            frozen = {i: weight for i, weight in enumerate(weights) if weight.key not in unfrozen}
            with function.dtypes():
                self._program = Program(
                    traced.jaxpr, profile, frozen=frozen, precision=settings.precision
                )
            folded, self._program.weights = self._program.weights, []
            self._folded = len(folded)
            folded_keys = {v: weight.key for v, weight in zip(self._program.graph.inputs, folded)}
            weights = [*folded, *(weight for weight in weights if weight.key in unfrozen)]
        self.weights = weights
        self.keys = [weight.key for weight in weights]
        self._gradient = InputGradient(function, settings.backend, settings.target, folded_keys)
        self._for_xla: XlaProgram | None = None
        self._shapes: XlaShapes | None = None
        self._form: XlaForm | None = None
        self._whole: Module | None = None
        self.xla_form: XlaFormMetadata | None = None
        self.rehearsal: Concrete | None = None
        self.warnings = function.standalone.warnings

    @property
    def is_whole_program(self) -> bool:
        return self._whole is not None

    @property
    def is_quantized(self) -> bool:
        return self._program is not None and self._program.is_quantized

    @property
    def regions(self) -> list[str]:
        return self._program.regions if self._program else []

    def plan(self, declared: Callable[[TracedSignature], Sequence[Shape]], may_split: bool) -> None:
        """Chooses the shapes that XLA serves. `may_split` says that rows are independent."""
        function, settings = self.function, self._settings
        avals = [*function.traced.jaxpr.in_avals, *function.traced.jaxpr.out_avals]
        if self._program is None or settings.backend != "auto":
            return
        if any(is_narrower_than_a_byte(aval.dtype) for aval in avals):  # jit_compile garbles them
            return
        with function.dtypes():
            self._for_xla = program = self._program.for_xla
        if program is None or not settings.has_xla_forms or not function.avals:
            return
        pays: Callable[[Shape], bool] = program.pays
        if function.name in settings.xla_shapes:
            pays = settings.xla_shapes[function.name].__contains__
        names = {n for aval in function.avals for d in aval.shape for n in dimension_variables(d)}
        batch = names.pop() if len(names) == 1 and (may_split or self._ignores_copies()) else None
        self._shapes = xla_shapes.choose(
            program, declared(function), pays, batch, may_split=may_split
        )

    def _ignores_copies(self) -> bool:
        if self.function.signature.independent_rows is False:
            return False
        return mixing_in_program(self.function, up_to_copies=True) is None

    def trace(self, variables: Variables, probe: XlaProbe) -> tuple[Concrete, Concrete | None]:
        """The concrete function from named inputs to named outputs, and its dry run, if any."""
        function = self.function
        specs = list(function.inputs.values())
        with function.dtypes():
            concrete = self._trace_forms(variables, probe)
            if function.is_stateful:
                commit = functools.partial(self._commit, variables)
                return transaction(concrete, specs, commit), transaction(concrete, specs, None)
        if self._form and (padding := self._form.shapes.padding):
            batched = batched_inputs(function)
            return concrete, warming(concrete, function.inputs, batched, padding, probe)
        return concrete, None

    def _trace_forms(self, variables: Variables, probe: XlaProbe) -> Concrete:
        traced = functools.partial(self._traced, variables, probe)
        self._form = self._lowered_form()
        try:
            concrete = traced(pad=False)
        except _NeedsXla:
            assert self._for_xla is not None
            self._form, self._whole = None, Module(self._for_xla.jaxpr, self._settings.target)
            return traced(pad=bool(self._settings.batch_buckets))
        if self._form and self._for_xla:
            shapes = self._form.shapes
            gains = [round(self._for_xla.gain(shape), 2) for shape in shapes.compiled]
            self.xla_form = XlaFormMetadata(
                list(map(dict, shapes.compiled)), gains, shapes.padding is not None
            )
            self.rehearsal = self._form.rehearsal()
        # Plain ops compile nothing, so padding would only slow them.
        elif self._settings.batch_buckets and any(op.type == XLA_OP for op in walk(concrete.graph)):
            return traced(pad=True)
        return concrete

    def _lowered_form(self) -> XlaForm | None:
        if self._for_xla is None or self._shapes is None:
            return None
        try:
            return XlaForm(self._for_xla, self.function.avals, self._shapes, self._settings.target)
        except Exception as error:  # the plain ops are the whole model without it
            self.warnings.append(
                f"signature '{self.function.name}' has no XLA form, since lowering it failed: "
                f"{first_line(error)}"
            )
            return None

    def _traced(self, variables: Variables, probe: XlaProbe, *, pad: bool) -> Concrete:
        function = self.function
        specs = list(function.inputs.values())

        def serve(*inputs: tf.Tensor) -> PyTree[tf.Tensor]:
            changes: list[Tensors] = []
            run: Callable[[Tensors], Tensors]
            run = functools.partial(self._run, variables, probe, changes)
            if pad:
                run = padded(run, function, self._settings.batch_buckets)
            operands = list(inputs) if self._checks_late else function.operands(inputs)
            answer = function.answer(run(operands))
            return (answer, changes) if function.is_stateful else answer

        return tf.function(serve, autograph=False).get_concrete_function(*specs)

    @property
    def _checks_late(self) -> bool:
        """A shape that XLA serves needs no check, and `operands` may have nothing else to do."""
        function = self.function
        if self._form is None or function.preprocess:
            return False
        given = [tf.TensorSpec(spec.shape, spec.dtype) for spec in function.inputs.values()]
        return given == list(map(tensor_spec, function.avals))

    def _run(
        self, variables: Variables, probe: XlaProbe, changes: list[Tensors], operands: Tensors
    ) -> Tensors:
        """The JAX function's outputs. `changes` gets what `_commit` needs."""
        traced, postprocess = self.function.traced, self.function.postprocess
        weights = variables.read(self.keys)
        args = [*operands, *(traced.tf_state.read() if traced.tf_state else ())]
        if self._form:
            checked = self.function.operands if self._checks_late else list
            results = self._form.choose(probe, weights, args, checked, self._emit)
        else:
            results = self._emit(weights, args)
        if not self._settings.trainable:
            results = self._gradient.attach(results, args, dict(zip(self.keys, weights)), variables)
        outputs, state, tf_values = traced.split(results)
        if traced.tf_state and postprocess and postprocess.summary.variables:
            traced.tf_state.write(tf_values)  # `postprocess` sees the new values
            tf_values = []
        changes += [state, tf_values]
        return outputs

    def _emit(self, weights: Tensors, args: Tensors) -> Tensors:
        if self._whole and self._program:
            return self._program.checks.asserted(self._whole.call([*weights, *args]))
        if self._program:
            return self._emit_plain(self._program, weights, args)
        if not self._settings.trainable:
            return self._computation.emit([*weights, *args])
        results = self._computation([*weights, *args])
        if error := self._computation.gradient_error():
            raise ConversionError(
                f"trainable=True needs a gradient, but signature '{self.function.name}' has none: "
                f"{first_line(error)}\nChange that operation, or leave trainable out."
            ) from error
        return results

    def _emit_plain(self, program: Program, weights: Tensors, args: Tensors) -> Tensors:
        outermost = tf.compat.v1.get_default_graph()
        count, wants_whole = 0, False

        def region(jaxpr: core.Jaxpr, operands: Sequence[tf.Tensor], sizes: Sizes) -> Tensors:
            nonlocal count, wants_whole
            count += 1
            is_nested = tf.compat.v1.get_default_graph() is not outermost
            wants_whole |= bool(self._for_xla and (self._shapes or is_nested or count > 1))
            if not wants_whole:
                return call_region(jaxpr, operands, sizes, self._settings.target)
            # These ops will be dropped. They go on only to list the other equations.
            avals = jaxpr.out_avals
            return [tf.zeros(sizes.shape(physical_shape(a)), to_tf(a.dtype)) for a in avals]

        results = program.emit(
            [*weights[self._folded :], *args],
            Sizes.solve(self.function.avals, args[: len(self.function.avals)]),
            weights[: self._folded],
            None if self._settings.backend == "tf" else region,
        )
        if wants_whole:
            raise _NeedsXla
        return results

    def _commit(self, variables: Variables, changes: list[Tensors]) -> None:
        traced, (state, tf_values) = self.function.traced, changes
        for parameter, value in zip(traced.written, state, strict=True):
            variables.write(parameter.key, value)
        if traced.tf_state and tf_values:
            traced.tf_state.write(tf_values)
