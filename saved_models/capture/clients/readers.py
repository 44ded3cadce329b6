"""What `preprocess` takes each string to hold, as the ops that read it show."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from jax2tf._base.graphs.walk import bodies

_IMAGE_DECODERS = ("DecodeImage", "DecodeJpeg", "DecodePng")


class _Group(NamedTuple):
    """One kind of feature of a parse op, and where the op has its keys, types and values."""

    keys: int  # the operand
    types: str  # the attribute
    outputs: int  # how many results each feature has
    values: int  # which of those holds its values
    shapes: str | None = None  # the attribute, for dense features
    is_list: bool = False  # whether it is among the feature lists of a SequenceExample


# In the order of the op's results.
_PARSERS = {
    "ParseExampleV2": (
        _Group(2, "sparse_types", 3, 1),
        _Group(3, "Tdense", 1, 0, "dense_shapes"),
        _Group(4, "ragged_value_types", 2, 0),
    ),
    "ParseSequenceExampleV2": (
        _Group(2, "context_sparse_types", 3, 1),
        _Group(3, "Tcontext_dense", 1, 0, "context_dense_shapes"),
        _Group(4, "context_ragged_value_types", 2, 0),
        _Group(5, "feature_list_sparse_types", 3, 1, is_list=True),
        _Group(6, "feature_list_dense_types", 2, 0, "feature_list_dense_shapes", is_list=True),
        _Group(7, "feature_list_ragged_value_types", 3, 0, is_list=True),
    ),
}


@dataclasses.dataclass(eq=False)
class Content:
    """What the strings of one input or feature hold: an image, a record, or else any text."""

    is_image: bool = False
    separator: bytes = b" "  # between the words of a text
    features: dict[tuple[str, bool], Feature] = dataclasses.field(default_factory=dict)


class Feature(NamedTuple):
    key: str
    is_list: bool
    dtype: tf.DType
    shape: tuple[int | None, ...]  # of a record's values; None for a size that it may choose
    has_default: bool
    content: Content


def contents(graph: tf.Graph, count: int) -> list[Content]:
    """What each of the graph's first `count` inputs holds."""
    found = [Content() for _ in range(count)]
    _follow(graph, [{content} for content in found])
    return found


def _follow(graph: tf.Graph, inputs: Sequence[set[Content]]) -> list[set[Content]]:
    """Notes the readers of these strings, and gives those that each result may hold."""
    known = {tensor.name: held for tensor, held in zip(graph.inputs, inputs)}

    def held_by(tensors: Sequence[tf.Tensor]) -> list[set[Content]]:
        # A variant is a list of tensors, or a ragged one.
        return [
            known.get(tensor.name, set()) if tensor.dtype in (tf.string, tf.variant) else set()
            for tensor in tensors
        ]

    for op in graph.get_operations():
        operands = held_by(op.inputs)
        if not any(operands):
            continue
        if op.type == "StringSplitV2" and (separator := tf.get_static_value(op.inputs[1])):
            for content in operands[0]:
                content.separator = np.asarray(separator).item()
        if op.type in _IMAGE_DECODERS:
            for content in operands[0]:
                content.is_image = True
        elif op.type in _PARSERS:
            for output, feature in _features(op):
                name = feature.key, feature.is_list
                own = [content.features.setdefault(name, feature) for content in operands[0]]
                known[output.name] = {feature.content for feature in own}
        elif inner := bodies(op):
            for body, arguments in inner:
                for output, held in zip(op.outputs, _follow(body, held_by(arguments))):
                    known.setdefault(output.name, set()).update(held)
        else:
            known.update((output.name, set().union(*operands)) for output in op.outputs)
    return held_by(graph.outputs)


def _features(op: tf.Operation) -> Iterator[tuple[tf.Tensor, Feature]]:
    """Each feature that a parse op reads, after the result that holds its values."""
    start = 0
    for group in _PARSERS[op.type]:
        dtypes, keys = op.get_attr(group.types), tf.get_static_value(op.inputs[group.keys])
        for index, key in enumerate(() if keys is None else keys):
            shape: tuple[int | None, ...] = (None,)
            has_default = False
            if group.shapes:
                shape = tuple(tf.TensorShape(op.get_attr(group.shapes)[index]))
            if group.shapes and not group.is_list:  # the last operands are their defaults
                has_default = bool(op.inputs[index - len(dtypes)].shape.num_elements())
            feature = Feature(
                key.decode(), group.is_list, dtypes[index], shape, has_default, Content()
            )
            yield op.outputs[start + group.values * len(dtypes) + index], feature
        start += group.outputs * len(dtypes)
