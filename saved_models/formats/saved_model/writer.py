"""Traced signatures as one TensorFlow object with shared variables, written as a SavedModel."""

import collections
import dataclasses
import functools
import hashlib
import inspect
import uuid
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import tensorflow as tf

from jax2tf._base.errors import ConversionError, first_line
from jax2tf._base.graphs.effects import STATE_MUTEX_PREFIX
from jax2tf._base.graphs.walk import all_nodes, walk
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import PyTree, Tensors
from jax2tf._compat.tensorflow.fingerprints import write_fingerprint
from jax2tf._compat.tensorflow.saving import AutoTrackable, as_if_saving, captured_resources
from jax2tf._convert import Computation, ComputationOptions
from jax2tf._xla import Target, call_region
from jax2tf.primitives.ir import profiles
from jax2tf.primitives.program import Program, Weight

from ...capture.signature import layout
from ...capture.traced_signature import TracedSignature
from ...store import row_facts
from ...store.folder import DEFAULT_SIGNATURE, DRY_RUN_PREFIX, GRAPH_FILES, XLA_OP, check_folder
from ...verify.rows.proof import padded
from .gradients import InputGradient
from .state import Concrete, exclusive, transaction
from .variables import Variables

type Backend = Literal["auto", "tf", "xla"]

# Signatures fold shared weights each in their own way, as long as that adds no more than this.
_MAX_GROWTH = 1.05


@dataclasses.dataclass(frozen=True)
class SaveSettings:
    backend: Backend
    target: Target
    precision: Literal["bfloat16", "int8"] | None = None
    trainable: bool = False
    batch_buckets: Sequence[int] = ()


def write(
    path: Path,
    functions: Sequence[TracedSignature],
    settings: SaveSettings,
    row_reasons: Mapping[str, str | None],
) -> list[str]:
    """Writes the graph and the weights. Returns the equations that were left to XLA regions."""
    written = {p.key for function in functions for p in function.traced.written}
    bodies = _bodies(functions, settings, written)
    variables = _variables(bodies, settings, written)
    root, functions_by_name, signatures = AutoTrackable(), {}, {}
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=True)
    mutex = STATE_MUTEX_PREFIX + uuid.uuid4().hex
    with as_if_saving(options):
        for body in bodies:
            function, name = body.function, body.function.name
            specs = list(function.inputs.values())
            concrete, dry_run = body.trace(variables)
            signatures[name] = functions_by_name[name] = concrete
            if function.is_stateful or not written.isdisjoint(body.keys):
                signatures[name] = exclusive(concrete, specs, mutex)
            if dry_run is not None:
                signatures[DRY_RUN_PREFIX + name] = exclusive(dry_run, specs, mutex)
    stored = variables.by_key.values()
    root.weights = {variable.name.removesuffix(":0"): variable for variable in stored}
    resources = [
        item for signature in signatures.values() for item in captured_resources(signature)
    ]
    assets = [asset for f in functions for stage in f.stages for asset in stage.assets]
    used = list({id(item): item for item in (*stored, *resources, *assets)}.values())
    root.variables = [item for item in used if isinstance(item, tf.Variable)]
    root.trainable_variables = [v for v in root.variables if v.trainable and settings.trainable]
    root.resources = [item for item in used if not isinstance(item, tf.Variable)]
    for function in functions:
        is_main = function.name == DEFAULT_SIGNATURE or len(functions) == 1
        call = _structured(function, functions_by_name[function.name])
        if is_main:
            root.__call__ = call  # type: ignore[method-assign]
        if function.name not in (DEFAULT_SIGNATURE, "signatures", *dir(root)):
            setattr(root, function.name, call)
    tf.saved_model.save(root, str(path), signatures, options)
    _finish_graph(path, row_reasons)
    return [region for body in bodies for region in body.regions]


def _finish_graph(path: Path, row_reasons: Mapping[str, str | None]) -> None:
    model = check_folder(path)
    row_facts.write(model.meta_graphs[0], row_reasons)
    for node in all_nodes(model.meta_graphs[0].graph_def):
        # TensorFlow names a lookup table after the author's path to its vocabulary file.
        if "Table" in node.op and "shared_name" in node.attr and node.attr["shared_name"].s:
            name = node.attr["shared_name"]
            name.s = f"table_{hashlib.sha256(name.s).hexdigest()}".encode()
    (path / GRAPH_FILES[0]).write_bytes(model.SerializeToString())
    write_fingerprint(path)


class _Body:
    """Emits one signature. `weights` are what its JAX program reads, folded or not."""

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
            options = ComputationOptions(settings.backend, settings.target)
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

    @property
    def regions(self) -> list[str]:
        return self._program.regions if self._program else []

    def trace(self, variables: Variables) -> tuple[Concrete, Concrete | None]:
        """The concrete function from named inputs to named outputs, and its dry run, if any."""
        function, buckets = self.function, self._settings.batch_buckets
        specs = list(function.inputs.values())

        def traced(pad: bool) -> Concrete:
            def serve(*inputs: tf.Tensor) -> PyTree[tf.Tensor]:
                changes: list[Tensors] = []
                run: Callable[[Tensors], Tensors] = functools.partial(self._run, variables, changes)
                if pad:
                    run = padded(run, function, buckets)
                answer = function.answer(run(function.operands(inputs)))
                return (answer, changes) if function.is_stateful else answer

            with function.dtypes():
                return tf.function(serve, autograph=False).get_concrete_function(*specs)

        concrete = traced(pad=False)
        # Plain ops compile nothing, so padding would only slow them.
        if buckets and any(op.type == XLA_OP for op in walk(concrete.graph)):
            concrete = traced(pad=True)
        if not function.is_stateful:
            return concrete, None
        with function.dtypes():
            commit = functools.partial(self._commit, variables)
            return transaction(concrete, specs, commit), transaction(concrete, specs, None)

    def _run(self, variables: Variables, changes: list[Tensors], operands: Tensors) -> Tensors:
        """The JAX function's outputs. `changes` gets what `_commit` needs."""
        traced, postprocess = self.function.traced, self.function.postprocess
        weights = variables.read(self.keys)
        args = [*operands, *(traced.tf_state.read() if traced.tf_state else ())]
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
        if self._program:
            fallback = functools.partial(call_region, target=self._settings.target)
            return self._program.emit(
                [*weights[self._folded :], *args],
                Sizes.solve(self.function.avals, args[: len(self.function.avals)]),
                weights[: self._folded],
                None if self._settings.backend == "tf" else fallback,
            )
        if not self._settings.trainable:
            return self._computation.emit([*weights, *args])
        results = self._computation([*weights, *args])
        if error := self._computation.gradient_error():
            raise ConversionError(
                f"trainable=True needs a gradient, but signature '{self.function.name}' has none: "
                f"{first_line(error)}\nChange that operation, or leave trainable out."
            ) from error
        return results

    def _commit(self, variables: Variables, changes: list[Tensors]) -> None:
        traced, (state, tf_values) = self.function.traced, changes
        for parameter, value in zip(traced.written, state, strict=True):
            variables.write(parameter.key, value)
        if traced.tf_state and tf_values:
            traced.tf_state.write(tf_values)


def _bodies(
    functions: Sequence[TracedSignature], settings: SaveSettings, written: set[Hashable]
) -> list[_Body]:
    """The fastest forms of the signatures in which they still share one copy of their weights."""
    parameters = [p for function in functions for p in function.traced.parameters]
    shared = {key for key, n in collections.Counter(p.key for p in parameters).items() if n > 1}
    profile = profiles.PORTABLE if settings.backend == "tf" else profiles.EXECUTOR
    bodies = [_Body(function, settings, written, profile) for function in functions]
    stored = _total(weight for body in bodies for weight in body.weights)
    if not shared or stored <= _MAX_GROWTH * _total(parameters):
        return bodies
    del bodies
    return [_Body(function, settings, written | shared, profile) for function in functions]


def _total(weights: Iterable[Any]) -> int:
    return sum({weight.key: weight.value.nbytes for weight in weights}.values())


def _variables(
    bodies: Sequence[_Body], settings: SaveSettings, written: set[Hashable]
) -> Variables:
    weights: dict[Hashable, Weight] = {}
    for body in bodies:
        weights |= {weight.key: weight for weight in body.weights if weight.key not in weights}
        body.weights = []
    trainable = {p.key for body in bodies for p in body.function.traced.parameters if p.trainable}
    trainable = trainable - written if settings.trainable else set()
    return Variables(weights, trainable)


def _structured(function: TracedSignature, signature: Concrete) -> Callable[..., Any]:
    """The signature as Python callers know the function: by its own arguments and results."""
    arguments, results = layout(function.arguments), layout(function.results)
    specs = list(function.inputs.values())

    def call(*args: PyTree[tf.Tensor]) -> PyTree[tf.Tensor]:
        inputs = dict(zip(tf.nest.flatten(arguments), tf.nest.flatten(args)))
        outputs = signature(*(inputs[position] for position in range(len(specs))))
        return jax.tree.map(lambda position: outputs[function.outputs[position]], results)

    names = function.argument_names[: len(arguments)]
    # TensorFlow's loader takes a function that starts with `self` for a method.
    if len(names) != len(arguments) or "self" in names or not all(map(str.isidentifier, names)):
        names = [f"input_{index}" for index in range(len(arguments))]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    vars(call)["__signature__"] = inspect.Signature([inspect.Parameter(n, kind) for n in names])
    absent = tf.type_spec_from_value(None)
    structure = tf.nest.map_structure(lambda i: absent if i is None else specs[i], arguments)
    # Without an input signature, the loaded function would be traced for each new shape.
    function_of_specs = tf.function(call, input_signature=structure, autograph=False)
    function_of_specs.get_concrete_function()
    return function_of_specs
