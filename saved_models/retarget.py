"""A copy of a SavedModel whose XLA modules an older TensorFlow can run."""

import dataclasses
import functools
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import tensorflow as tf
from jax.extend.mlir import ir
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from jax2tf._base.errors import ConversionError, ModelError
from jax2tf._base.graphs.walk import all_nodes, reachable_nodes
from jax2tf._base.types import StrPath
from jax2tf._xla import Reader, Target, written_for

from .store.engines import digest_of_copy
from .store.folder import GRAPH_FILES, XLA_OP, check_folder, load_known_libraries, local_path
from .store.metadata import read_metadata, write_metadata
from .store.publishing.draft import publishing
from .store.records import EXAMPLES_FILE
from .store.requirements import needed_nodes, require_release
from .verify.replay import verify

# The fingerprint is a hash of the old graph.
_NOT_COPIED = (*GRAPH_FILES, "fingerprint.pb")


@dataclasses.dataclass(frozen=True)
class Retargeted:
    path: Path
    min_tf_version: str
    modules: int  # how many distinct XLA modules were rewritten
    examples: int  # how many stored examples the copy was verified on
    gradient_problem: str | None  # why the copy's saved gradient still needs a newer TensorFlow
    xla_form_problem: str | None  # why plain ops will answer in place of its XLA form

    def __str__(self) -> str:
        text = (
            f"Wrote {self.path} for TensorFlow {self.min_tf_version} or newer. "
            f"XLA modules rewritten: {self.modules}. "
        )
        if self.examples:
            text += f"The copy gives JAX's values on its {self.examples} stored examples."
        else:
            text += "It has no stored examples, so its answers were not checked."
        if problem := self.gradient_problem:
            text += f"\nOnly its gradient, which serving does not use, is left behind: {problem}"
        if problem := self.xla_form_problem:
            text += f"\nPlain ops will answer there in place of its XLA form: {problem}"
        return text


def retarget(path: StrPath, destination: StrPath, *, min_tf_version: str = "2.18") -> Retargeted:
    """Writes a copy of a SavedModel whose XLA modules an older TensorFlow can run.

    Args:
      path: the model's folder. It may come from `save` or from `jax.experimental.jax2tf`.
      destination: the copy's folder. A copy with stored examples is verified before it appears.
      min_tf_version: the oldest TensorFlow that must run the copy, from "2.15" up.

    Raises:
      ConversionError: an op needs a newer TensorFlow.
      VerificationError: the copy does not give JAX's values.
      ModelError: the model is damaged, the library of a custom op has not been loaded, or
        `destination` cannot take the copy.

    Example:
      retarget("models/classifier/1", "models/for-2.15", min_tf_version="2.15")
    """
    reader = Target(min_tf_version).reader
    source = local_path(path)
    model = check_folder(source, read_weights=True)
    if source.resolve() in local_path(destination).resolve().parents:
        raise ModelError(f"'{destination}' is inside '{source}'. Choose a path outside the model.")
    if has_examples := (source / EXAMPLES_FILE).exists():
        load_known_libraries(source)

    # A function is stored once for each signature that calls it.
    rewrite = functools.cache(functools.partial(_rewritten, source, reader))
    needed, optional = _modules(model, needed_nodes), _modules(model, reachable_nodes)
    gradient_problem = xla_form_problem = None
    for node in _xla_nodes(model):
        module = node.attr["module"].s
        try:
            node.attr["module"].s = rewrite(module)
        except ConversionError as error:
            if module in needed:
                raise
            if module in optional:
                xla_form_problem = str(error)
                continue
            gradient_problem = str(error)
        node.attr["version"].i = min(node.attr["version"].i, reader.op_version)
        if not reader.reads_shardy and "use_shardy_partitioner" in node.attr:
            del node.attr["use_shardy_partitioner"]
    require_release(model, min_tf_version)

    with publishing(destination) as draft:
        _copy_files(source, draft.path)
        (draft.path / GRAPH_FILES[0]).write_bytes(model.SerializeToString(deterministic=True))
        graph = next(source / name for name in GRAPH_FILES if (source / name).exists())
        _restrict(draft.path / GRAPH_FILES[0], like=graph)
        if metadata := read_metadata(source):
            digest = metadata.lite_digest and digest_of_copy(
                metadata.lite_digest, source, draft.path
            )
            metadata = dataclasses.replace(metadata, min_tf_version=reader.name, lite_digest=digest)
            write_metadata(draft.path, metadata)
        examples = verify(draft.path).examples if has_examples else 0
    modules = rewrite.cache_info().currsize
    return Retargeted(
        draft.published, reader.name, modules, examples, gradient_problem, xla_form_problem
    )


def _modules(model: SavedModel, nodes: Callable[..., Iterator[tf.compat.v1.NodeDef]]) -> set[bytes]:
    return {
        node.attr["module"].s
        for graph in model.meta_graphs
        for node in nodes(graph.graph_def, _saved_functions(graph))
        if node.op == XLA_OP
    }


def _saved_functions(meta_graph: tf.compat.v1.MetaGraphDef) -> set[str]:
    """The functions that `tf.saved_model.load` offers."""
    return {
        name
        for node in meta_graph.object_graph_def.nodes
        for name in (
            *node.function.concrete_functions,
            node.bare_concrete_function.concrete_function_name,
        )
        if name
    }


def _xla_nodes(model: SavedModel) -> list[tf.compat.v1.NodeDef]:
    nodes = (node for graph in model.meta_graphs for node in all_nodes(graph.graph_def))
    return [node for node in nodes if node.op == XLA_OP]


def _rewritten(source: Path, reader: Reader, module: bytes) -> bytes:
    try:
        return written_for(reader, module).module
    except ir.MLIRError, jax.errors.JaxRuntimeError:
        raise ModelError(
            f"'{source}' holds an XLA module that JAX {jax.__version__} cannot read. It is "
            "corrupt, or a newer JAX wrote it; in that case, upgrade JAX."
        ) from None


def _copy_files(source: Path, destination: Path) -> None:
    """Unlike `shutil.copytree`, this does not make the copy of a read-only model read-only.

    Others get no access that they lacked.
    """
    for folder, _, names in os.walk(source, onerror=_raise, followlinks=True):
        copy = destination / Path(folder).relative_to(source)
        copy.mkdir(exist_ok=True)
        _restrict(copy, like=Path(folder))
        for name in names:
            if copy != destination or name not in _NOT_COPIED:
                shutil.copyfile(Path(folder, name), copy / name)
                _restrict(copy / name, like=Path(folder, name))


def _restrict(copy: Path, like: Path) -> None:
    mode = stat.S_IMODE(copy.stat().st_mode)
    if closed := mode & ~like.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        copy.chmod(mode & ~closed)


def _raise(error: OSError) -> None:
    raise error
