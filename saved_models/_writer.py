"""Traced signatures as one TensorFlow object with shared variables, written as a SavedModel."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import uuid
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import tensorflow as tf

from jax2tf._call_tf._graphs import STATE_MUTEX_PREFIX, walk
from jax2tf._compat.saving import AutoTrackable, as_if_saving, captured_resources
from jax2tf._convert import Computation, Options
from jax2tf._interpreter import Halving, Program, Weight
from jax2tf._sizes import Sizes
from jax2tf._xla import Target, call_region
from jax2tf.saved_models._folder import (
    DEFAULT_SIGNATURE,
    DRY_RUN_PREFIX,
    GRAPH_FILES,
    XLA_OP,
    check_folder,
)
from jax2tf.saved_models._function import Function
from jax2tf.saved_models._rows import padded
from jax2tf.saved_models._signature import layout
from jax2tf.saved_models._variables import Variables

type Tensors = list[tf.Tensor]

# Signatures fold shared weights each in their own way, as long as that adds no more than this.
_MAX_GROWTH = 1.05


@dataclasses.dataclass(frozen=True)
class Settings:
    backend: str
    target: Target
    precision: str | None = None
    trainable: bool = False
    batch_buckets: Sequence[int] = ()


def write(path: Path, functions: Sequence[Function], settings: Settings) -> list[str]:
    """Writes the graph and the weights. Returns the equations that were left to XLA regions."""
    written = {p.key for function in functions for p in function.traced.written}
    bodies = _bodies(functions, settings, written)
    variables = _variables(bodies, settings, written)
    stored = variables.by_keys.values()
    root, functions_by_name, signatures = AutoTrackable(), {}, {}
    root.weights = {variable.name.removesuffix(":0"): variable for variable in stored}
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=settings.trainable)
    mutex = STATE_MUTEX_PREFIX + uuid.uuid4().hex
    with as_if_saving(options):
        for body in bodies:
            function, name = body.function, body.function.name
            signatures[name] = functions_by_name[name] = body.trace(variables)
            if function.is_stateful or not written.isdisjoint(body.keys):
                signatures[name] = _exclusive(function, signatures[name], mutex)
            if function.is_stateful:
                dry_run = body.trace(variables, keep_state=True)
                signatures[DRY_RUN_PREFIX + name] = _exclusive(function, dry_run, mutex)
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
    if root.resources:
        _rename_tables(path)
    return [region for body in bodies for region in body.regions]


def _rename_tables(path: Path) -> None:
    """TensorFlow names a lookup table after the author's path to its vocabulary file."""
    model = check_folder(path)
    graph = model.meta_graphs[0].graph_def
    for node in (*graph.node, *(node for f in graph.library.function for node in f.node_def)):
        if "Table" in node.op and "shared_name" in node.attr and node.attr["shared_name"].s:
            name = node.attr["shared_name"]
            name.s = f"table_{hashlib.sha256(name.s).hexdigest()}".encode()
    (path / GRAPH_FILES[0]).write_bytes(model.SerializeToString())
    (path / "fingerprint.pb").unlink(missing_ok=True)  # it describes the graph as it was


class _Body:
    """Emits one signature. `weights` are what its JAX program reads, folded or not."""

    def __init__(
        self, function: Function, settings: Settings, unfrozen: set[Hashable], halving: Halving
    ) -> None:
        self.function, self._settings = function, settings
        traced = function.traced
        weights = [Weight(p.name, p.value, p.key) for p in traced.parameters]
        self._program: Program | None = None
        if settings.trainable or settings.backend == "xla":
            options = Options(settings.backend, settings.target)
            with function.dtypes():
                self._computation = Computation(traced.jaxpr, options)
        else:
            frozen = {i: weight for i, weight in enumerate(weights) if weight.key not in unfrozen}
            with function.dtypes():
                self._program = Program(
                    traced.jaxpr,
                    frozen=frozen,
                    precision=settings.precision,
                    portable=settings.backend == "tf",
                    halving=halving,
                )
            folded, self._program.weights = self._program.weights, []
            self._folded = len(folded)
            weights = [*folded, *(weight for weight in weights if weight.key in unfrozen)]
        self.weights = weights
        self.keys = [weight.key for weight in weights]

    @property
    def regions(self) -> list[str]:
        return self._program.regions if self._program else []

    def trace(self, variables: Variables, *, keep_state: bool = False) -> Any:
        """The signature's concrete function, from named inputs to named outputs."""
        function, buckets = self.function, self._settings.batch_buckets
        run: Callable[[Tensors], Tensors] = functools.partial(self._run, variables, keep_state)

        def traced(run: Callable[[Tensors], Tensors]) -> Any:
            def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
                with function.restoring_variables() if keep_state else contextlib.nullcontext():
                    return function.answer(run(function.operands(inputs)))

            with function.dtypes():
                concrete = tf.function(serve, autograph=False).get_concrete_function
                return concrete(*function.inputs.values())

        concrete = traced(run)
        # Plain ops compile nothing, so padding would only slow them.
        if buckets and any(op.type == XLA_OP for op in walk(concrete.graph)):
            return traced(padded(run, function, buckets))
        return concrete

    def _run(self, variables: Variables, keep_state: bool, operands: Tensors) -> Tensors:
        traced = self.function.traced
        args = [
            *variables.read(self.keys),
            *operands,
            *(traced.tf_state.read() if traced.tf_state else ()),
        ]
        if self._program:
            fallback = functools.partial(call_region, target=self._settings.target)
            results = self._program.emit(
                args[self._folded :],
                Sizes.solve(self.function.avals, operands),
                args[: self._folded],
                None if self._settings.backend == "tf" else fallback,
            )
        elif self._settings.trainable:
            results = self._computation(args)
        else:
            results = self._computation.emit(args)
        outputs, state, tf_values = traced.split(results)
        if not keep_state:
            for parameter, value in zip(traced.written, state):
                variables.write(parameter.key, value)
        if traced.tf_state:
            traced.tf_state.write(tf_values)
        return outputs


def _bodies(
    functions: Sequence[Function], settings: Settings, written: set[Hashable]
) -> list[_Body]:
    """The fastest forms of the signatures in which they still share one copy of their weights."""
    parameters = [p for function in functions for p in function.traced.parameters]
    shared = {key for key, n in collections.Counter(p.key for p in parameters).items() if n > 1}
    for halving in Halving:
        bodies = [_Body(function, settings, written, halving) for function in functions]
        # Halves are counted in elements, since two copies in bfloat16 take no more bytes than one.
        measure = "nbytes" if halving is Halving.NONE else "size"
        stored = _total((weight for body in bodies for weight in body.weights), measure)
        if not shared or stored <= _MAX_GROWTH * _total(parameters, measure):
            return bodies
        del bodies
    return [_Body(function, settings, written | shared, Halving.NONE) for function in functions]


def _total(weights: Iterable[Any], measure: str) -> int:
    return sum({weight.key: getattr(weight.value, measure) for weight in weights}.values())


def _variables(bodies: Sequence[_Body], settings: Settings, written: set[Hashable]) -> Variables:
    weights: dict[Hashable, Weight] = {}
    for body in bodies:
        weights |= {weight.key: weight for weight in body.weights if weight.key not in weights}
        body.weights = []
    trainable = {p.key for body in bodies for p in body.function.traced.parameters if p.trainable}
    trainable = trainable - written if settings.trainable else set()
    return Variables(weights, trainable, stack=settings.backend == "auto")


def _exclusive(function: Function, concrete: Any, mutex: str) -> Any:
    """A server runs requests side by side, so those that touch the state wait for their turn."""

    def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        lock = tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name=mutex))
        with tf.control_dependencies([lock]):
            outputs = concrete(*inputs)
        with tf.control_dependencies(list(outputs.values())):
            released = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        with tf.control_dependencies([released]):
            return {name: tf.identity(output) for name, output in outputs.items()}

    return tf.function(serve, autograph=False).get_concrete_function(*function.inputs.values())


def _structured(function: Function, signature: Any) -> Any:
    """The signature as Python callers know the function: by its own arguments and results."""
    arguments, results = layout(function.arguments), layout(function.results)
    specs = list(function.inputs.values())

    def call(*args: Any) -> Any:
        inputs = dict(zip(tf.nest.flatten(arguments), tf.nest.flatten(args)))
        outputs = signature(*(inputs[position] for position in range(len(specs))))
        return jax.tree.map(lambda position: outputs[function.outputs[position]], results)

    names = function.argument_names[: len(arguments)]
    if len(names) == len(arguments) and all(map(str.isidentifier, names)):
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        vars(call)["__signature__"] = inspect.Signature([inspect.Parameter(n, kind) for n in names])
    structure = jax.tree.map(specs.__getitem__, arguments)
    function_of_specs = tf.function(call, autograph=False)
    function_of_specs.get_concrete_function(*structure)
    return function_of_specs
