"""Traced signatures as one TensorFlow object with shared variables, written as a SavedModel."""

import collections
import hashlib
import inspect
import uuid
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import tensorflow as tf

from jax2tf._base.graphs.effects import STATE_MUTEX_PREFIX
from jax2tf._base.graphs.walk import all_nodes
from jax2tf._base.types import PyTree
from jax2tf._compat.tensorflow.fingerprints import write_fingerprint
from jax2tf._compat.tensorflow.saving import AutoTrackable, as_if_saving, captured_resources
from jax2tf.primitives.ir import profiles
from jax2tf.primitives.program import Weight

from ...capture.clients import composites
from ...capture.signature import layout
from ...capture.traced_signature import TracedSignature
from ...store import row_facts
from ...store.folder import (
    DEFAULT_SIGNATURE,
    DRY_RUN_PREFIX,
    GRAPH_FILES,
    METHOD_NAMES,
    check_folder,
)
from ...store.metadata import XlaFormMetadata
from .body import Body
from .probe import XlaProbe
from .settings import SaveSettings
from .state import Concrete, exclusive
from .variables import Variables
from .xla_shapes import Shape

# Signatures fold shared weights each in their own way, as long as that adds no more than this.
_MAX_GROWTH = 1.05
_NOTHING_QUANTIZED = (
    'precision="int8" changed nothing, since the model has no large, frozen float32 matrix that '
    "only products read."
)


class Written(NamedTuple):
    regions: list[str]  # the equations that have no plain form
    has_whole_program: bool  # whether a signature is one XLA program because of those
    xla_forms: dict[str, XlaFormMetadata]  # by signature
    warnings: list[str]
    precision: str | None  # the one that was asked for, unless it applied to nothing


def write(
    path: Path,
    functions: Sequence[TracedSignature],
    settings: SaveSettings,
    row_reasons: Mapping[str, str | None],
    declared: Callable[[TracedSignature], Sequence[Shape]],
) -> Written:
    """Writes the graph and the weights. `declared` gives the shapes that an XLA form may serve."""
    written = {p.key for function in functions for p in function.traced.written}
    bodies = _bodies(functions, settings, written)
    variables = _variables(bodies, settings, written)
    root, functions_by_name, signatures = AutoTrackable(), {}, {}
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=True)
    mutex = STATE_MUTEX_PREFIX + uuid.uuid4().hex
    probe = XlaProbe()
    with as_if_saving(options):
        for body in bodies:
            function, name = body.function, body.function.name
            specs = list(function.inputs.values())
            body.plan(declared, may_split=row_reasons[name] is None)
            concrete, dry_run = body.trace(variables, probe)
            signatures[name] = functions_by_name[name] = concrete
            if function.is_stateful or not written.isdisjoint(body.keys):
                signatures[name] = exclusive(concrete, specs, mutex)
                dry_run = dry_run and exclusive(dry_run, specs, mutex)
            if dry_run is not None:
                signatures[DRY_RUN_PREFIX + name] = dry_run
    probe.rehearsals += [body.rehearsal for body in bodies if body.rehearsal]
    if probe.rehearsals:
        root.xla_works = probe
    stored = variables.by_key.values()
    root.weights = {variable.name.removesuffix(":0"): variable for variable in stored}
    resources = [
        item for signature in signatures.values() for item in captured_resources(signature)
    ]
    assets = [asset for f in functions for stage in f.stages for asset in stage.assets]
    used = list({id(item): item for item in (*stored, *resources, *assets)}.values())
    root.variables = [item for item in used if isinstance(item, tf.Variable)]
    root.trainable_variables = [v for v in root.variables if v.trainable and settings.trainable]
    root.resources = [item for item in used if not isinstance(item, tf.Variable | XlaProbe)]
    for function in functions:
        is_main = function.name == DEFAULT_SIGNATURE or len(functions) == 1
        call = _structured(function, functions_by_name[function.name])
        if is_main:
            root.__call__ = call  # type: ignore[method-assign]
        if function.name not in (DEFAULT_SIGNATURE, "signatures", *dir(root)):
            setattr(root, function.name, call)
    tf.saved_model.save(root, str(path), signatures, options)
    _finish_graph(path, functions, row_reasons)
    warnings = [warning for body in bodies for warning in body.warnings]
    precision = settings.precision
    if precision == "int8" and not any(body.is_quantized for body in bodies):
        warnings.append(_NOTHING_QUANTIZED)
        precision = None
    return Written(
        [region for body in bodies for region in body.regions],
        any(body.is_whole_program for body in bodies),
        {body.function.name: body.xla_form for body in bodies if body.xla_form},
        warnings,
        precision,
    )


def _finish_graph(
    path: Path, functions: Sequence[TracedSignature], row_reasons: Mapping[str, str | None]
) -> None:
    model = check_folder(path)
    for function in functions:
        definition = model.meta_graphs[0].signature_def[function.name]
        definition.method_name = METHOD_NAMES[function.signature.method]
    row_facts.write(model.meta_graphs[0], row_reasons)
    for node in all_nodes(model.meta_graphs[0].graph_def):
        # TensorFlow names a lookup table after the author's path to its vocabulary file.
        if "Table" in node.op and "shared_name" in node.attr and node.attr["shared_name"].s:
            name = node.attr["shared_name"]
            name.s = f"table_{hashlib.sha256(name.s).hexdigest()}".encode()
    (path / GRAPH_FILES[0]).write_bytes(model.SerializeToString())
    write_fingerprint(path)


def _bodies(
    functions: Sequence[TracedSignature], settings: SaveSettings, written: set[Hashable]
) -> list[Body]:
    """The fastest forms of the signatures in which they still share one copy of their weights."""
    parameters = [p for function in functions for p in function.traced.parameters]
    shared = {key for key, n in collections.Counter(p.key for p in parameters).items() if n > 1}
    profile = profiles.PORTABLE if settings.backend == "tf" else profiles.EXECUTOR
    bodies = [Body(function, settings, written, profile) for function in functions]
    stored = _total(weight for body in bodies for weight in body.weights)
    if not shared or stored <= _MAX_GROWTH * _total(parameters):
        return bodies
    del bodies
    return [Body(function, settings, written | shared, profile) for function in functions]


def _total(weights: Iterable[Any]) -> int:
    return sum({weight.key: weight.value.nbytes for weight in weights}.values())


def _variables(bodies: Sequence[Body], settings: SaveSettings, written: set[Hashable]) -> Variables:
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
    specs = [
        whole.spec if composites.is_composite(whole) else whole
        for whole in composites.refilled(function.arguments, function.inputs.values())
    ]

    def call(*args: PyTree[tf.Tensor]) -> PyTree[tf.Tensor]:
        inputs = dict(zip(tf.nest.flatten(arguments), tf.nest.flatten(args)))
        parts = [composites.taken_apart(inputs[position]) for position in range(len(specs))]
        answer = signature(*jax.tree.leaves(parts))
        outputs = composites.refilled(function.results, map(answer.get, function.outputs))
        return jax.tree.map(lambda position: composites.assembled(outputs[position]), results)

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
