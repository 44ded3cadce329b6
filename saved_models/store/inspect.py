"""What a SavedModel takes, gives and needs, as `save` and `inspect` report it."""

import dataclasses
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from jax2tf._base.errors import ModelError
from jax2tf._base.types import StrPath

from . import row_facts
from .commands import BATCHING_FLAGS, XLA_FLAG, Request, commands
from .engines import Choice
from .folder import DEFAULT_SIGNATURE, DRY_RUN_PREFIX, METHOD_NAMES, check_folder, local_path
from .metadata import Metadata, XlaFormMetadata, read_metadata
from .op_libraries import KNOWN_LIBRARIES, NOT_IN_TF_SERVING, listed, op_names
from .records import BATCHING_FILE, sample_inputs
from .requirements import custom_ops, has_cuda_module, has_xla_module, needs_xla, newer_demand
from .tensors import REST_DTYPES, Tensor, described

_MAX_LISTED_SHAPES = 20


@dataclasses.dataclass(frozen=True)
class SignatureReport:
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    # These are None for a model that `save` did not write.
    rows_independent: bool | None = None
    stateful: bool | None = None
    why_not_batched: str | None = None
    xla_form: XlaFormMetadata | None = None
    choices: Sequence[Choice] = ()  # what backend="fastest" measured and chose for each shape
    method: str = "predict"  # or "classify" or "regress", which answer Predict too


@dataclasses.dataclass(frozen=True)
class Report:
    """A model on disk. Print it, or read its fields.

    Attributes:
      backend: "tf" for plain ops, "xla" for XLA programs, "auto" for a model with both.
      reason: why the model has that back end.
      size: the bytes of all its files.
      largest_error: the largest absolute difference from JAX in a float output of the examples.
      relative_error: with `precision`, mean |got - want| / mean |want| of the worst float output.
      changed_labels: with `precision`, the share of an integer or boolean output that changed. If
        the model has none, it is the share of rows that have another largest element.
      min_tf_version: the oldest TensorFlow that it was written for.
      serving_flags: what TF Serving needs besides the model's name, its path and the ports.
      op_libraries: the packages, such as "tensorflow-text", whose ops it uses.
      custom_ops: the ops that neither TensorFlow nor those packages have.
      needs_custom_server: whether a stock TF Serving lacks one of its ops.
      has_cuda_module: whether it holds an XLA program that was compiled for CUDA.
    """

    path: Path
    backend: str
    reason: str
    signatures: dict[str, SignatureReport]
    weights: dict[str, Tensor]
    size: int
    largest_error: float | None
    relative_error: float | None
    changed_labels: float | None
    precision: str | None
    trainable: bool
    min_tf_version: str
    serving_flags: list[str]
    warnings: list[str]
    request: Request | None = dataclasses.field(repr=False)
    op_libraries: list[str]
    custom_ops: list[str]
    needs_custom_server: bool
    has_cuda_module: bool
    op_library_flags: Sequence[str] = ()  # the values of --op_library, if the user has said

    @property
    def needs_xla(self) -> bool:
        return XLA_FLAG in self.serving_flags

    @property
    def _gains_from_xla(self) -> bool:
        return not self.needs_xla and any(s.xla_form for s in self.signatures.values())

    @property
    def commands(self) -> dict[str, str]:
        """Shell commands that serve the model and query it."""
        flags = self.serving_flags
        if self._gains_from_xla:
            flags = [XLA_FLAG, *flags]
        for_cuda = self.needs_xla and self.has_cuda_module and not self.needs_custom_server
        result = commands(self.path, flags, self.min_tf_version, self.request, for_cuda)
        if self.custom_ops:
            names = self.op_library_flags or ["YOUR_LIBRARY.so"]
            result["jax2tf"] += " " + shlex.join(f"--op_library={name}" for name in names)
        if self.needs_custom_server:
            del result["docker"]
        return result

    @property
    def _op_libraries_text(self) -> str:
        texts = [
            f"{library.package} (in jax2tf's '{library.extra}' extra; before tf.saved_model.load, "
            f"import {library.module})"
            for library in KNOWN_LIBRARIES
            if library.package in self.op_libraries
        ]
        if self.custom_ops:
            texts.append(f"your own, for {listed(self.custom_ops)}")
        return "; ".join(texts)

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(dataclasses.replace(self, request=None))
        del fields["request"], fields["op_library_flags"]
        return fields | {"path": str(self.path), "commands": self.commands}

    def __str__(self) -> str:
        count = sum(math.prod(size or 0 for size in w.shape or ()) for w in self.weights.values())
        kind = "trainable" if self.trainable else "for inference"
        facts = {
            "Back end": f"{self.backend} ({self.reason})",
            "Size": readable_size(self.size),
            "Weights": f"{count:,} values in {len(self.weights)} variables, {kind}",
            "TensorFlow": f"{self.min_tf_version} or newer",
            "Op libraries": self._op_libraries_text,
        }
        if self.largest_error is not None:
            precision = f", in {self.precision}" if self.precision else ""
            facts["Largest error"] = f"{self.largest_error:.2g} against JAX{precision}"
        facts |= accuracy_facts(self.relative_error, self.changed_labels)
        lines = [f"SavedModel {self.path}", *fact_lines(facts)]
        for name, signature in self.signatures.items():
            state = " (each call changes its state)" if signature.stateful else ""
            method = "" if signature.method == "predict" else f", for {signature.method.title()}"
            lines += [
                f"Signature {name}{method}{state}",
                *tensor_lines(signature.inputs, signature.outputs),
            ]
            if signature.xla_form:
                lines += _xla_form_lines(signature.xla_form)
            lines += [f"  fastest for {c}" for c in signature.choices[:_MAX_LISTED_SHAPES]]
            if signature.why_not_batched:
                lines.append(f"  requests must not share a batch: {signature.why_not_batched}")
        servers = self.commands
        query = servers.pop("curl", None)
        lines += ["Serve it with one of", *(f"  {command}" for command in servers.values())]
        if self._gains_from_xla:
            lines.append(f"  Without {XLA_FLAG}, plain ops answer every request.")
        if self.op_libraries and not self.needs_custom_server:
            lines.append(f"  TF Serving has the ops of {', '.join(self.op_libraries)} built in.")
        if query:
            lines += ["Query it with", f"  {query}"]
        return "\n".join([*lines, *(f"Warning: {text}" for text in self.warnings)])


def inspect(path: StrPath) -> Report:
    """Describes any SavedModel, without loading its weights.

    Args:
      path: the model's folder.

    Raises:
      ModelError: the folder is no SavedModel that a server can load, or it is damaged.

    Example:
      print(inspect("models/classifier/1").commands["docker"])
    """
    folder = local_path(path)
    graphs = check_folder(folder).meta_graphs
    graph = next((g for g in graphs if tf.saved_model.SERVING in g.meta_info_def.tags), None)
    if graph is None:
        raise ModelError(f"'{folder}' has no graph with the tag 'serve', so no server can load it.")
    weights, trainable = _weights(graph)
    stored = read_metadata(folder)
    metadata = stored or _from_elsewhere(graph, trainable)
    signatures = dict(_signatures(graph, metadata))
    flags = [XLA_FLAG] if needs_xla(graph.graph_def) else []
    may_batch = not any(signature.why_not_batched for signature in signatures.values())
    if may_batch and (folder / BATCHING_FILE).exists():
        flags += BATCHING_FLAGS
    errors = [signature.largest_error for signature in metadata.signatures.values()]
    release, warnings = metadata.min_tf_version, [*_rest_warnings(signatures), *metadata.warnings]
    if metadata.batch_buckets and not may_batch:
        warnings.append(
            "batch_buckets was accepted on samples, without a proof. Save the model again."
        )
    if stored and (demand := newer_demand(graph.graph_def, release)):
        release, op = demand
        warnings.append(f"the model needs TensorFlow {release} or newer for its {op} op.")
    ops, custom = op_names(graph.graph_def), custom_ops(graph.graph_def)
    if lacking := [*custom, *ops & NOT_IN_TF_SERVING]:
        warnings.append(
            f"a stock TF Serving 2.19.1 lacks {listed(lacking)}. Use jax2tf serve, or build "
            "TF Serving with a library that has what it lacks."
        )
    return Report(
        path=folder,
        backend=metadata.backend,
        reason=metadata.reason,
        signatures=signatures,
        weights=weights,
        size=sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()),
        largest_error=max((error for error in errors if error is not None), default=None),
        relative_error=metadata.relative_error,
        changed_labels=metadata.changed_labels,
        precision=metadata.precision,
        trainable=metadata.trainable,
        min_tf_version=release,
        serving_flags=flags,
        warnings=warnings,
        request=_request(folder, signatures),
        op_libraries=[library.package for library in KNOWN_LIBRARIES if ops & library.ops],
        custom_ops=custom,
        needs_custom_server=bool(lacking),
        has_cuda_module=has_cuda_module(graph.graph_def),
    )


def _from_elsewhere(graph: tf.compat.v1.MetaGraphDef, trainable: bool) -> Metadata:
    """What the graph itself tells about a model that `save` did not write."""
    return Metadata(
        backend="xla" if has_xla_module(graph.graph_def) else "tf",
        reason="it was not written by jax2tf.save",
        precision=None,
        trainable=trainable,
        min_tf_version=".".join(graph.meta_info_def.tensorflow_version.split(".")[:2]),
        batch_buckets=[],
        versions={},
        signatures={},
        warnings=[],
    )


def _signatures(
    graph: tf.compat.v1.MetaGraphDef, metadata: Metadata
) -> Iterator[tuple[str, SignatureReport]]:
    known, reasons = metadata.signatures, row_facts.read(graph)
    methods = {full_name: method for method, full_name in METHOD_NAMES.items()}
    for name, definition in sorted(graph.signature_def.items()):
        if name.startswith(("__", DRY_RUN_PREFIX)) and name not in known:
            continue
        inputs, outputs = described(definition.inputs), described(definition.outputs)
        independent = reasons[name] is None if reasons else None
        report = SignatureReport(inputs, outputs, independent, None, reasons.get(name))
        if facts := known.get(name):
            report = dataclasses.replace(report, stateful=facts.stateful, xla_form=facts.xla_form)
        choices = [choice for choice in metadata.choices if choice.signature == name]
        method = methods.get(definition.method_name, "predict")
        yield name, dataclasses.replace(report, choices=choices, method=method)


def _xla_form_lines(form: XlaFormMetadata) -> list[str]:
    names = list(form.shapes[0])
    shapes = "its one shape"
    if names:
        values = sorted([shape[name] for name in names] for shape in form.shapes)
        text = ", ".join(map(_as_tuple, values[:_MAX_LISTED_SHAPES]))
        if len(values) > _MAX_LISTED_SHAPES:
            text += f" and {len(values) - _MAX_LISTED_SHAPES} more"
        shapes = f"{_as_tuple(names)} = {text}"
    if form.pads:
        shapes += ", and pads other batches to those where that pays"
    gains = " to ".join(dict.fromkeys(f"{gain:.1f}" for gain in (min(form.gains), max(form.gains))))
    return [f"  XLA serves {shapes}", f"  at an estimated {gains} times the speed of plain ops"]


def _as_tuple(items: Sequence[object]) -> str:
    text = ", ".join(map(str, items))
    return f"({text})" if len(items) > 1 else text


def _weights(graph: tf.compat.v1.MetaGraphDef) -> tuple[dict[str, Tensor], bool]:
    """The variables by name, and whether any is trainable."""
    variables = [
        node.variable for node in graph.object_graph_def.nodes if node.HasField("variable")
    ]
    entries = [
        (variable.name, Tensor.from_proto(variable.dtype, variable.shape)) for variable in variables
    ]
    if not graph.HasField("object_graph_def"):  # TensorFlow 1
        entries = [
            (node.name, Tensor.from_proto(node.attr["dtype"].type, node.attr["shape"].shape))
            for node in graph.graph_def.node
            if node.op in ("VarHandleOp", "VariableV2")
        ]
    weights: dict[str, Tensor] = {}
    for index, (name, tensor) in enumerate(entries):
        weights[f"{name}_{index}" if name in weights else name] = tensor
    return weights, any(variable.trainable for variable in variables)


def _rest_warnings(signatures: Mapping[str, SignatureReport]) -> list[str]:
    return [
        f"'{key}' of signature '{name}' is {tensor.dtype}, which REST cannot carry. "
        "Use gRPC, or cast it in preprocess or postprocess."
        for name, signature in signatures.items()
        for key, tensor in (*signature.inputs.items(), *signature.outputs.items())
        if tensor.dtype not in REST_DTYPES
    ]


def _request(folder: Path, signatures: Mapping[str, SignatureReport]) -> Request | None:
    """The smallest request for the main signature, if REST can carry one."""
    name = DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in signatures else min(signatures, default=None)
    if name is None or not signatures[name].inputs or _rest_warnings({name: signatures[name]}):
        return None
    requests = sample_inputs(folder, name, signatures[name].inputs)
    smallest = min(requests, key=lambda inputs: sum(x.size for x in inputs.values()))
    return Request.of(name, smallest, signatures[name].method)


def accuracy_facts(relative_error: float | None, changed_labels: float | None) -> dict[str, str]:
    facts = {}
    if relative_error is not None:
        facts["Mean error"] = f"{relative_error:.2%} of the outputs' size"
    if changed_labels is not None:
        facts["Labels"] = f"{changed_labels:.2%} changed"
    return facts


def fact_lines(facts: Mapping[str, str]) -> list[str]:
    return [f"  {name + ':':15}{text}" for name, text in facts.items() if text]


def tensor_lines(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> list[str]:
    return [
        *(f"  input   {name}: {tensor}" for name, tensor in inputs.items()),
        *(f"  output  {name}: {tensor}" for name, tensor in outputs.items()),
    ]


def readable_size(size: float) -> str:
    for unit in ("kB", "MB"):
        size /= 1000
        if size < 999:
            return f"{size:.3g} {unit}"
    return f"{size / 1000:.3g} GB"
