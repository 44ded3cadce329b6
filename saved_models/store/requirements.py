"""What a saved graph needs of the TensorFlow that runs it."""

import base64
import hashlib
import re
from collections.abc import Iterable, Iterator

import tensorflow as tf
from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from jax2tf._base.errors import ConversionError
from jax2tf._base.graphs.walk import all_nodes, callees, reachable_nodes

from .folder import XLA_FORM_MARK, XLA_OP
from .op_history import ADDED, KNOWN_OPS, NEWEST
from .op_libraries import KNOWN_LIBRARIES, op_names

_ADDED_IN = {feature: release for release, text in ADDED.items() for feature in text.split()}
_KNOWN_OPS = frozenset(re.findall(r"\S{4}", KNOWN_OPS))


def needs_xla(graph_def: tf.compat.v1.GraphDef) -> bool:
    """Whether a server has to compile something: a module, or a function with `jit_compile`."""
    library = graph_def.library.function
    compiled = {function.signature.name for function in library if _must_compile(function)}
    return any(
        node.op == XLA_OP or _must_compile(node) or not compiled.isdisjoint(callees(node))
        for node in needed_nodes(graph_def)
    )


def needed_nodes(
    graph_def: tf.compat.v1.GraphDef, also_called: Iterable[str] = ()
) -> Iterator[tf.compat.v1.NodeDef]:
    """The reachable nodes, without those of XLA forms that plain ops can stand in for."""
    names = (function.signature.name for function in graph_def.library.function)
    optional = {name for name in names if XLA_FORM_MARK in name}
    nodes = reachable_nodes(graph_def, also_called, never_called=optional)
    return (node for node in nodes if optional.isdisjoint(callees(node)))


def has_cuda_module(graph_def: tf.compat.v1.GraphDef) -> bool:
    modules = (node for node in all_nodes(graph_def) if node.op == XLA_OP)
    return any("platforms" in n.attr and b"CUDA" in n.attr["platforms"].list.s for n in modules)


def has_xla_module(graph_def: tf.compat.v1.GraphDef) -> bool:
    return any(node.op == XLA_OP for node in reachable_nodes(graph_def))


def _must_compile(node_or_function: tf.compat.v1.NodeDef | FunctionDef) -> bool:
    attributes = node_or_function.attr
    return "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b


def oldest_tensorflow(graph_def: tf.compat.v1.GraphDef) -> tuple[str, str] | None:
    """The oldest release that has all that the graph uses, and an op that needs it; None for 2.15.

    Give it the graph as it is saved, without the attributes that have their default values. Every
    function counts, since a loader imports even those that nothing calls. An op from a library asks
    for that library, and not for a release.
    """
    demands = {
        (_ADDED_IN[feature], node.op)
        for node in all_nodes(graph_def)
        for feature in _features(node)
        if feature in _ADDED_IN
    }
    # Of any other op, we know only that the installed release has it.
    installed = max(".".join(tf.__version__.split(".")[:2]), NEWEST, key=_numbers)
    ops = filter(_is_tensorflows, op_names(graph_def))
    demands |= {(installed, op) for op in ops if fingerprint(op) not in _KNOWN_OPS}
    return max(sorted(demands), key=lambda demand: _numbers(demand[0]), default=None)


def custom_ops(graph_def: tf.compat.v1.GraphDef) -> list[str]:
    """The ops that neither TensorFlow nor a known library has."""
    ops = op_names(graph_def).difference(*(library.ops for library in KNOWN_LIBRARIES))
    return sorted(op for op in ops if not _is_tensorflows(op))


def _is_tensorflows(op: str) -> bool:
    """Loading a library adds nothing to `tf.raw_ops`. TensorFlow reserves the underscore."""
    return fingerprint(op) in _KNOWN_OPS or op.startswith("_") or hasattr(tf.raw_ops, op)


def newer_demand(graph_def: tf.compat.v1.GraphDef, release: str) -> tuple[str, str] | None:
    """What `oldest_tensorflow` gives, if that is newer than `release`."""
    demand = oldest_tensorflow(graph_def)
    return demand if demand and _numbers(demand[0]) > _numbers(release) else None


def require_release(model: SavedModel, release: str) -> None:
    for graph in model.meta_graphs:
        if demand := newer_demand(graph.graph_def, release):
            needed, op = demand
            raise ConversionError(
                f"min_tf_version is {release}, but the model's {op} op needs TensorFlow {needed}. "
                "Raise min_tf_version, or write that step with other ops."
            )


def _features(node: tf.compat.v1.NodeDef) -> Iterator[str]:
    yield node.op
    for name, value in node.attr.items():
        if not name.startswith("_"):
            yield from attribute_features(node.op, name, value)
            yield from _types(value)


def attribute_features(op: str, name: str, value: tf.compat.v1.AttrValue) -> list[str]:
    """The attribute, and then its types and words, as the table spells them."""
    words = [word.decode("latin-1") for word in (value.s, *value.list.s) if 0 < len(word) < 100]
    return [f"{op}.{name}", *(f"{op}.{name}={entry}" for entry in (*_types(value), *words))]


def _types(value: tf.compat.v1.AttrValue) -> list[str]:
    known = types_pb2.DataType.DESCRIPTOR.values_by_number
    return [known[n].name for n in (value.type, *value.list.type) if n and n in known]


def fingerprint(op: str) -> str:
    """Four letters, which keep the list of all ops short."""
    return base64.b64encode(hashlib.sha256(op.encode()).digest()[:3]).decode()


def _numbers(release: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", release)[:2]]
