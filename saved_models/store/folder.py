"""Reading a SavedModel's folder, and saying what is wrong with one."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from jax2tf._base.errors import ModelError
from jax2tf._base.types import StrPath

from .metadata import read_metadata
from .op_libraries import op_names, provide_ops

GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
METHOD_NAMES = {
    "predict": tf.saved_model.PREDICT_METHOD_NAME,
    "classify": tf.saved_model.CLASSIFY_METHOD_NAME,
    "regress": tf.saved_model.REGRESS_METHOD_NAME,
}
DEFAULT_SIGNATURE = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY
# A signature's twin for warm-up. It changes no state, and compiles the sizes that are padded to.
DRY_RUN_PREFIX = "dry_run/"
XLA_OP = "XlaCallModule"
# The flag that says whether a model's XLA forms run, and a part of their functions' names.
XLA_WORKS, XLA_FORM_MARK = "jax2tf_xla_works", "jax2tf_xla_form"
_SERVING_TAGS = (tf.saved_model.SERVING,)
# The checkpoint's last entry, so reading it shows a truncated file without reading the weights.
_OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


def local_path(path: StrPath) -> Path:
    text = os.fspath(path)
    if not text:
        raise ModelError("the model's path is empty.")
    if re.match(r"\w{2,}://", text):
        raise ModelError(f"'{text}' is a URL. Use a local folder, and copy the model across.")
    if "[" in text:
        raise ModelError(
            f"TensorFlow cannot read weights under '{text}', since it takes '[' for the start of "
            "a pattern. Use a path without square brackets."
        )
    if "\\" in text and os.sep != "\\":
        raise ModelError(
            f"TensorFlow cannot read weights under '{text}', since it takes a backslash for an "
            "escape. Separate folders with '/'."
        )
    return Path(text).expanduser()


def is_saved_model(path: Path) -> bool:
    return any((path / name).is_file() for name in GRAPH_FILES)


def is_version(path: Path) -> bool:
    """Whether TF Serving takes a child of a base path with this name for a version."""
    return bool(re.fullmatch(r"-?[0-9]{1,19}", path.name)) and abs(int(path.name)) < 2**63


def versions(base_path: StrPath) -> dict[int, Path]:
    """The versions under a base path, lowest first."""
    children = sorted(Path(base_path).iterdir(), reverse=True)
    return dict(sorted({int(c.name): c for c in children if is_version(c)}.items()))


def check_folder(path: StrPath, *, read_weights: bool = False) -> SavedModel:
    """Returns the parsed graph file, or raises a ModelError that says why `path` can't be loaded.

    Damage in the middle of the weights shows only with `read_weights`, or when they are restored.
    """
    folder = local_path(path)
    try:
        _check_layout(folder)
        read_metadata(folder)
        model = _read_graph(folder)
        _check_assets(folder, model)
        if any(_has_checkpoint(graph) for graph in model.meta_graphs):
            _check_weights(folder, read_weights)
    except OSError as error:
        raise ModelError(f"cannot read '{error.filename or folder}': {error.strerror}.") from None
    return model


@contextlib.contextmanager
def explain_load_errors(
    path: StrPath, tags: Iterable[str] | None = _SERVING_TAGS, *, served_only: bool = True
) -> Iterator[None]:
    """Runs `load_known_libraries`, and turns a failure to load the model into a ModelError."""
    load_known_libraries(path, tags, served_only=served_only)
    try:
        yield
    except (tf.errors.OpError, OSError, RuntimeError, ValueError, TypeError, LookupError) as error:
        check_folder(path, read_weights=True)
        raise ModelError(f"TensorFlow cannot load '{path}': {brief(error)}") from error


def load_known_libraries(
    path: StrPath, tags: Iterable[str] | None = _SERVING_TAGS, *, served_only: bool = True
) -> None:
    """Checks the folder, and that this process then has the ops of the graph with these tags.

    A session needs only the ops that it can run, while `tf.saved_model.load` needs them all.
    """
    for graph in check_folder(path).meta_graphs:
        if tags is None or set(graph.meta_info_def.tags) == set(tags):
            provide_ops(op_names(graph.graph_def, served_only=served_only), local_path(path))


def brief(error: BaseException) -> str:
    """The cause in an error, without the stack traces and node lists that TensorFlow adds."""
    text = re.sub(r"\{\{.*?\}\}|\[\[.*?\]\]|\[Op:.*", "", getattr(error, "message", str(error)))
    text = text.split("Original stack trace")[0]
    lines = [line for line in text.splitlines() if line.strip()]
    if "Graph execution error" in text:
        lines = lines[-1:]
    return " ".join(" ".join(lines).split())[:500] or type(error).__name__


def _check_layout(folder: Path) -> None:
    if not folder.exists():
        raise ModelError(f"'{folder}' does not exist.")
    if not folder.is_dir():
        raise ModelError(f"'{folder}' is a file, but a SavedModel is a folder.")
    if is_saved_model(folder):
        return
    if numbered := versions(folder):
        raise ModelError(
            f"'{folder}' is a base path that holds versions, not a SavedModel. "
            f"Name one version, such as '{numbered[max(numbered)]}'."
        )
    raise ModelError(f"'{folder}' is not a SavedModel: saved_model.pb is missing.")


def _read_graph(folder: Path) -> SavedModel:
    file = next(folder / name for name in GRAPH_FILES if (folder / name).is_file())
    model = SavedModel()
    with contextlib.suppress(message.DecodeError, text_format.ParseError, UnicodeDecodeError):
        if file.suffix == ".pb":
            model.ParseFromString(file.read_bytes())
        else:
            text_format.Parse(file.read_bytes(), model)
        if any(graph.graph_def.node for graph in model.meta_graphs):
            return model
    raise ModelError(f"'{file}' is truncated or corrupt. Copy or export the model again.")


def _check_assets(folder: Path, model: SavedModel) -> None:
    for graph in model.meta_graphs:
        for asset in graph.asset_file_def:
            if not (folder / "assets" / asset.filename).exists():
                raise ModelError(f"'{folder}' is incomplete: assets/{asset.filename} is missing.")


def _has_checkpoint(graph: tf.compat.v1.MetaGraphDef) -> bool:
    return graph.HasField("object_graph_def") or any(
        node.op in ("VarHandleOp", "VariableV2") for node in graph.graph_def.node
    )


def _check_weights(folder: Path, read_all: bool) -> None:
    variables = folder / "variables"
    for pattern in ("variables.index", "variables.data-*"):
        if not any(variables.glob(pattern)):
            raise ModelError(f"'{folder}' is incomplete: variables/{pattern} is missing.")
    try:
        reader = tf.train.load_checkpoint(str(variables / "variables"))
        for key, dtype in reader.get_variable_to_dtype_map().items():
            if key == _OBJECT_GRAPH_KEY or (read_all and dtype.is_numpy_compatible):
                reader.get_tensor(key)
    except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
        raise ModelError(
            f"the weights in '{variables}' are truncated or corrupt ({brief(error)}). "
            "Copy or export the model again."
        ) from None
