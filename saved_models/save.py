"""`save`: trace, write beside the target, reload, compare with JAX, and only then publish."""

import contextlib
import dataclasses
import functools
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import jax
import numpy as np
import tensorflow as tf

from jax2tf._base.errors import ConversionError, ModelError, first_line
from jax2tf._base.types import PyTree, StrPath
from jax2tf._xla import Target
from jax2tf.primitives.ir import profiles

from .capture.garbage import release, without_full_collections
from .capture.signature import EntryPoint, Signature, named_signatures
from .capture.traced_signature import TracedSignature
from .fastest.decision import Decision, write_fastest
from .formats.saved_model.settings import Backend, SaveSettings
from .formats.saved_model.writer import Written, write
from .progress import begin_stage, showing_stages
from .store import records
from .store.folder import check_folder
from .store.inspect import Report, inspect
from .store.metadata import Metadata, SignatureMetadata, write_metadata
from .store.publishing import user_files
from .store.publishing.draft import Version, check_target, publishing
from .store.requirements import has_xla_module, require_release
from .verify.accuracy import Reduction
from .verify.checks import Checked, Checks, XlaFormError
from .verify.fault.explain import explaining_mismatches
from .verify.fault.sides import PlainOps, Side, Xla
from .verify.rows import proof
from .verify.tolerance import Tolerance

_BACKENDS = ("auto", "tf", "xla", "fastest")
_DEFAULT_RELEASE = "2.18"
_DEFAULT_PLATFORMS = ("cpu", "cuda")
_PRECISIONS = {
    None: None,
    "bfloat16": Reduction(
        'precision="bfloat16"',
        "Leave it out, or give the sensitive products precision=jax.lax.Precision.HIGHEST.",
        ruinous_error=0.05,
    ),
    "int8": Reduction(
        'precision="int8"',
        "Leave it out, or give the sensitive products precision=jax.lax.Precision.HIGHEST.",
        ruinous_error=0.1,
    ),
}


def save(
    path: StrPath,
    fn: EntryPoint | Mapping[str, EntryPoint],
    inputs: PyTree[tf.TensorSpec] = None,
    params: PyTree = None,
    *,
    polymorphic_shapes: PyTree[str | None] = None,
    polymorphic_constraints: Sequence[str] = (),
    preprocess: Callable[..., PyTree[tf.Tensor]] | None = None,
    postprocess: Callable[[PyTree[tf.Tensor]], PyTree[tf.Tensor]] | None = None,
    examples: Iterable[PyTree] | None = None,
    store_examples: bool = False,
    tolerance: Tolerance = None,
    backend: Literal["auto", "tf", "xla", "fastest"] = "auto",
    precision: Literal["bfloat16", "int8"] | None = None,
    trainable: bool = False,
    version: Version = None,
    batch_buckets: Sequence[int] | None = None,
    independent_rows: bool | None = None,
    min_tf_version: str | None = None,
    platforms: Sequence[str] | None = None,
) -> Report:
    """Writes a JAX function as a SavedModel that was checked against `jax.jit`.

    `path` holds the previous model, whole, until the new one has passed.

    Args:
      path: the model's folder. Only a SavedModel or an empty folder is replaced.
      fn: a function, a module of Flax, Equinox or Keras, a `jax.export.Exported`, a `Signature`,
        or a dict of them by name. The arrays that it closes over become named variables.
      inputs: a pytree of `tf.TensorSpec`s for each argument, as a client sends them. With
        `preprocess`, they may be `tf.RaggedTensorSpec`s and `tf.SparseTensorSpec`s too.
      params: if given, `fn` is called as `fn(params, *args)`.
      polymorphic_shapes: as in `convert`, for the JAX arguments after `params`.
      polymorphic_constraints: facts about those sizes, such as "length <= 512".
      preprocess: a TensorFlow function from the inputs to the argument, or the tuple of them.
      postprocess: a TensorFlow function from the result of `fn` to the outputs, which may be
        ragged or sparse.
      examples: argument tuples to verify the model on. By default they are made up.
      store_examples: ships `examples` in the model, for `jax2tf verify` and warm-up. By default it
        holds only made-up inputs of their shapes.
      tolerance: the largest absolute error to accept in the float outputs, or a dict of them by
        the outputs' names. By default it follows from the precision of each output.
      backend: "auto" for plain ops, and an XLA form where that pays; "tf" for plain ops alone;
        "xla" for one XlaCallModule; or "fastest", to time plain ops, XLA and LiteRT at each
        declared shape, and keep the winner.
      precision: "bfloat16" runs matrix products and convolutions in that type. "int8" stores
        large matrices in that type, and rounds the rows that they multiply as the model runs.
      trainable: keeps the original weights and JAX's gradient, for fine-tuning in TensorFlow.
      version: a number or "next", to add a version under the TF Serving base path `path`.
      batch_buckets: the batch sizes to warm up and, where XLA runs, to pad each batch to.
      independent_rows: True if no row of a batch influences another, though `save` cannot prove
        it. False keeps requests out of each other's batches.
      min_tf_version: the oldest TensorFlow that must run the model, from "2.15" up. By default
        it is "2.18", or the oldest that has the ops of `preprocess` and `postprocess`.
      platforms: what to compile for besides "cpu", of "cuda", "rocm" and "tpu". By default, XLA
        programs cover "cuda".

    Returns:
      A report. Printed, it shows the signatures, the largest error and the commands that serve.

    Raises:
      ConversionError: the back end, or `min_tf_version`, cannot express a part of the program.
      VerificationError: the written model does not give JAX's values.
      ShapeError: `inputs`, `polymorphic_shapes` and `examples` do not agree on a shape.
      ModelError: `path` cannot take the model, a name cannot be used, or the rows are not as
        independent as `batch_buckets` or `independent_rows` says.

    Example:
      images = tf.TensorSpec([None, 224, 224, 3], tf.float32, name="image")
      report = jax2tf.save("models/classifier", model.apply, [images], params, version="next")
      print(report)
    """
    signatures = named_signatures(
        fn,
        inputs=inputs,
        params=params,
        polymorphic_shapes=polymorphic_shapes,
        polymorphic_constraints=polymorphic_constraints,
        preprocess=preprocess,
        postprocess=postprocess,
        examples=examples,
        independent_rows=independent_rows,
    )
    release = _DEFAULT_RELEASE if min_tf_version is None else min_tf_version
    target = Target(release, _DEFAULT_PLATFORMS if platforms is None else platforms)
    # The model is verified here, on the CPU.
    target = dataclasses.replace(target, platforms=["cpu", *(target.platforms or ())])
    settings = SaveSettings("auto", target, precision, bool(trainable), _buckets(batch_buckets))
    chosen, reason = _backend(backend, settings, signatures, platforms)
    settings = dataclasses.replace(settings, backend=chosen)
    check_target(path, version)

    with showing_stages(path, "Tracing"), without_full_collections():
        functions = [TracedSignature(name, signature) for name, signature in signatures.items()]
        begin_stage("Running the examples in JAX")
        reduction = _PRECISIONS[precision]
        checks = Checks(functions, tolerance, store_examples, reduction, settings.batch_buckets)
        export = _Export(functions, settings, checks)
        with publishing(path, version) as draft, _explaining_mismatches(settings):
            write_draft = functools.partial(export.write, draft.path)
            if backend == "fastest" and chosen == "auto":
                decision = write_fastest(
                    draft.path, functions, checks.reference, settings, write_draft
                )
            else:
                write_draft(settings)
                decision = Decision(reason)
            export.write_records(draft.path, decision)
            if min_tf_version is not None:
                require_release(check_folder(draft.path), min_tf_version)
            report = inspect(draft.path)
            begin_stage("Publishing")
    return dataclasses.replace(report, path=draft.published)


def _buckets(sizes: Sequence[int] | None) -> list[int]:
    if sizes is None:
        return []
    if isinstance(sizes, np.ndarray):
        sizes = sizes.tolist()
    if not (
        isinstance(sizes, list | tuple | range | set)
        and 0 < len(sizes) <= 100
        and all(np.issubdtype(type(size), np.integer) and 0 < size <= 2**16 for size in sizes)
    ):
        raise ValueError(
            "batch_buckets must list up to 100 batch sizes from 1 to 65536, such as [1, 8, 32], "
            f"but got {sizes!r:.80}."
        )
    return sorted(set(map(int, sizes)))


def _backend(
    backend: Backend | Literal["fastest"],
    settings: SaveSettings,
    signatures: Mapping[str, Signature],
    platforms: Sequence[str] | None,
) -> tuple[Backend, str]:
    """The back end to write, with the reason for it if that is known already."""
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {_BACKENDS}, but got {backend!r}.")
    if settings.precision not in (choices := tuple(_PRECISIONS)):
        raise ValueError(f"precision must be one of {choices}, but got {settings.precision!r}.")
    is_exported = any(isinstance(s.fn, jax.export.Exported) for s in signatures.values())
    if is_exported and backend == "tf":
        raise ConversionError(
            'an exported function is XLA code, so backend="tf" needs its Python function instead.'
        )
    chosen: Backend
    if backend == "tf" or backend == "xla":
        chosen, reason = backend, f'backend="{backend}" was asked for'
    elif accelerators := [name for name in platforms or () if name != "cpu"]:
        chosen, reason = "xla", f"platforms names {accelerators[0]}"
    elif is_exported:
        chosen, reason = "xla", "an exported function is XLA code already"
    else:
        chosen, reason = "auto", ""
    if settings.precision and settings.trainable:
        raise ValueError("precision is for inference, so it does not go with trainable=True.")
    if settings.precision and chosen == "xla":
        raise ValueError(f"precision needs plain ops, but {reason}.")
    return chosen, reason


def _explaining_mismatches(settings: SaveSettings) -> contextlib.AbstractContextManager[None]:
    profile = profiles.PORTABLE if settings.backend == "tf" else profiles.EXECUTOR
    side: Side = PlainOps(profile, settings.target)
    if settings.backend == "xla":
        side = Xla(settings.target)
    return explaining_mismatches([side], "how the model was saved, or how TensorFlow runs it")


def _why_rows_stay_apart(function: TracedSignature, buckets: Sequence[int]) -> str | None:
    """Why requests to this signature may be neither joined nor padded, if they may not."""
    claim = function.signature.independent_rows
    if claim is None:
        reason = proof.mixing_in_program(function)
    elif not claim:
        reason = "independent_rows is False"
    elif unfit := proof.unfit_for_batches(function):
        raise ModelError(
            f"independent_rows is True, but in signature '{function.name}', {unfit}. "
            "Leave independent_rows out."
        )
    else:
        reason = None
    if reason and buckets:
        override = ", or pass independent_rows=True if you know better"
        if proof.unfit_for_batches(function):
            override = ""
        raise ModelError(
            f"batch_buckets needs rows that do not influence each other, but in signature "
            f"'{function.name}', {reason}. Leave batch_buckets out{override}."
        )
    return reason


class _Export:
    """Writes and checks a model. The records describe the one that it wrote last."""

    def __init__(
        self, functions: list[TracedSignature], settings: SaveSettings, checks: Checks
    ) -> None:
        self._functions, self._checks = functions, checks
        self._rows = {f.name: _why_rows_stay_apart(f, settings.batch_buckets) for f in functions}

    def write(self, folder: Path, settings: SaveSettings) -> tuple[Written, Checked]:
        try:
            return self._write_and_check(folder, settings)
        except XlaFormError as error:
            problem = first_line(error)
        settings = dataclasses.replace(settings, has_xla_forms=False)
        written, checked = self._write_and_check(folder, settings)
        written.warnings.append(f"the model has no XLA form, since {problem}")
        return written, checked

    def _write_and_check(self, folder: Path, settings: SaveSettings) -> tuple[Written, Checked]:
        begin_stage("Writing the model")
        shutil.rmtree(folder)
        folder.mkdir()
        release(self._functions)
        written = write(folder, self._functions, settings, self._rows, self._checks.declared)
        release(self._functions)
        begin_stage("Comparing it with JAX")
        advice = "" if settings.backend == "xla" else 'backend="xla" runs JAX\'s own program.'
        checked = self._checks.run(folder, advice, written.xla_forms)
        self._last = settings, written, checked
        return written, checked

    def write_records(self, path: Path, decision: Decision) -> None:
        settings, written, checked = self._last
        backend, reason = settings.backend, decision.reason
        records.write_cases(path, checked.stored)
        records.write_warmup(path, checked.warmup)
        if settings.batch_buckets and all(map(proof.suits_server_batching, self._functions)):
            records.write_batching_parameters(path, settings.batch_buckets)
        if backend == "auto":
            if not has_xla_module(check_folder(path).meta_graphs[0].graph_def):
                backend = "tf"
            reason = reason or _what_it_holds(backend, written)
        metadata = Metadata(
            backend=backend,
            reason=reason,
            precision=written.precision,
            trainable=settings.trainable,
            min_tf_version=settings.target.reader.name,
            batch_buckets=list(settings.batch_buckets),
            versions={"jax": jax.__version__, "tensorflow": tf.__version__},
            signatures={
                f.name: SignatureMetadata(
                    list(f.inputs),
                    f.outputs,
                    f.is_stateful,
                    checked.largest_errors[f.name],
                    written.xla_forms.get(f.name),
                )
                for f in self._functions
            },
            warnings=list(map(_without_folders, [*written.warnings, *checked.warnings])),
            choices=list(decision.choices),
            lite_digest=decision.lite_digest,
            relative_error=checked.accuracy.relative_error,
            changed_labels=checked.accuracy.changed_labels,
        )
        write_metadata(path, metadata)
        user_files.write_checksums(path)


def _without_folders(warning: str) -> str:
    """A warning may quote an error, whose source lines would show clients the author's folders."""
    return re.sub(r"(?<= at )/.*?/(?=[^/]+:\d)", "", warning)


def _what_it_holds(backend: str, written: Written) -> str:
    if backend == "tf":
        return "every equation has a plain TensorFlow form"
    if written.xla_forms and not written.regions:
        return "plain ops, and an XLA form for the shapes where that is faster"
    names = ", ".join(sorted({region.partition(" ")[0] for region in written.regions}))
    if written.has_whole_program:
        return f"one XLA program, since there are no plain ops for {names}"
    return f"plain ops, with XLA for {names or 'what has none'}"
