"""Requests that owe nothing to the user's data, and that `preprocess` can read."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import tensorflow as tf

from jax2tf._base.types import NamedArrays, PyTree

from ..stage import Stage
from .composites import Composite, is_composite, refilled
from .readers import Content, Feature, contents

type Shapes = Sequence[Sequence[int]]

# For a leading size, and for the first of the others. Unequal sizes show a confused axis.
USUAL_SIZES = ((1, 5), (3, 8))
# The floats of each variety of request. The first suits logarithms and roots, and the second is
# normally distributed.
RANGES = ((0.1, 0.9), None, (1.1, 4), (10, 30), (1000, 3000), (-0.9, -0.1), (-30, -10))
_IMAGE_SIZE = (240, 256)
_ROW_LENGTH = 4


class _Style(NamedTuple):
    """How to fill what has no fixed length."""

    length: int | None  # of a record's features; None lets all rows differ
    integers: Literal["random", "rising", "ones", "splits"]  # in those features


# A parse op does not say which features are the indices, lengths or splits of another. So these
# are tried in turn, until `preprocess` accepts one.
_STYLES = (
    _Style(None, "random"),
    _Style(2, "rising"),
    _Style(2, "ones"),
    _Style(2, "splits"),
    _Style(12, "rising"),
)


class Extent(NamedTuple):
    """A length that a client chooses: that of a text, or of the rows of an input or a feature."""

    content: Content
    is_text: bool


type Lengths = Mapping[Extent, int]


class MadeUp:
    """Makes up requests for a signature with these `arguments`, and these `inputs` by name."""

    def __init__(
        self,
        arguments: tuple[PyTree, ...],
        inputs: Mapping[str, tf.TensorSpec],
        preprocess: Stage | None,
    ) -> None:
        self._inputs, self._preprocess = inputs, preprocess
        self._wholes = refilled(arguments, list(inputs))
        held = [Content()] * len(inputs)
        if preprocess:
            held = contents(preprocess.graph.graph, len(inputs))
        self._contents = dict(zip(inputs, held))
        self._has_styles = any(c.features for c in held) or any(map(is_composite, self._wholes))

    @property
    def extents(self) -> list[Extent]:
        found = [
            self._rows_of(whole)
            for whole in self._wholes
            if is_composite(whole) or not self._inputs[whole].shape[1:].is_fully_defined()
        ]
        for name, spec in self._inputs.items():
            if spec.dtype == tf.string:
                found += _extents_within(self._contents[name])
        return found

    def _rows_of(self, whole: str | Composite) -> Extent:
        return Extent(self._contents[jax.tree.leaves(whole)[0]], is_text=False)

    def uneven(self) -> Iterator[NamedArrays]:
        """Requests with one batch size, whose other lengths differ as far as `preprocess` allows.

        In the usual ones, a text has one word and all inputs have rows of one length.
        """
        lengths = {extent: 4 + 2 * number for number, extent in enumerate(self.extents)}
        if self._preprocess and lengths:
            request = self.usual(1, lengths)
            if self._preprocess.attempt(request.values()) is not None:
                yield request
            else:
                yield from (self.usual(1, {extent: 6}) for extent in lengths)

    def usual(self, variety: int, lengths: Lengths | None = None) -> NamedArrays:
        """A request that has `USUAL_SIZES[variety]` wherever the specs leave a size open."""
        leading, usual = USUAL_SIZES[variety]
        shapes: list[list[int]] = []
        dense_shapes = {}
        for whole in self._wholes:
            chosen = (lengths or {}).get(self._rows_of(whole))
            other = chosen or usual
            if not is_composite(whole):
                shapes.append(_filled(self._inputs[whole].shape, leading, other))
            elif whole.is_ragged:
                shapes += _ragged_shapes(whole.spec, leading, other)
            else:
                sizes = _filled(whole.spec.shape, leading, other)
                count = sizes[0] * min(_ROW_LENGTH, math.prod(sizes[1:]))
                count = min(chosen or count, math.prod(sizes))
                shapes += [[count, len(sizes)], [count], [len(sizes)]]
                dense_shapes[whole.components[2]] = np.array(sizes, np.int64)
        return self.of_shapes(shapes, variety, dense_shapes, lengths)

    def like(
        self, request: NamedArrays, variety: int, lengths: Lengths | None = None
    ) -> NamedArrays:
        """A request with the shapes of this one."""
        shapes = [array.shape for array in request.values()]
        return self.of_shapes(shapes, variety, request, lengths)

    def of_shapes(
        self,
        shapes: Shapes,
        variety: int,
        dense_shapes: NamedArrays,
        lengths: Lengths | None = None,
    ) -> NamedArrays:
        """`dense_shapes` has that component of each sparse input."""
        for style in _STYLES:
            request = self._request(shapes, _Values(variety, style, lengths or {}), dense_shapes)
            if not (self._has_styles and self._preprocess):
                return request
            if self._preprocess.attempt(request.values()) is not None:
                return request
        # What `preprocess` says about the plainest one is of most use to its author.
        return self._request(shapes, _Values(variety, _STYLES[0], lengths or {}), dense_shapes)

    def _request(self, shapes: Shapes, values: _Values, dense_shapes: NamedArrays) -> NamedArrays:
        request = {
            name: values.array(shape, spec.dtype, self._contents[name])
            for (name, spec), shape in zip(self._inputs.items(), shapes)
        }
        is_even = values.style.length is not None
        for whole in filter(is_composite, self._wholes):
            if whole.is_ragged:
                longest = values.lengths.get(self._rows_of(whole))
                request.update(_row_splits(whole, request, is_even, longest))
            else:
                indices, _, name = whole.components
                request[name] = dense_shapes[name]
                request[indices] = _indices(len(request[indices]), request[name], is_even)
        return request


def _extents_within(content: Content) -> Iterator[Extent]:
    if not (content.features or content.is_image):
        yield Extent(content, is_text=True)
    for feature in content.features.values():
        if feature.is_list or None in feature.shape:
            yield Extent(feature.content, is_text=False)
        if feature.dtype == tf.string:
            yield from _extents_within(feature.content)


def _filled(shape: tf.TensorShape, leading: int, other: int) -> list[int]:
    usual = itertools.chain([leading], itertools.repeat(other))
    return [n if size is None else size for size, n in zip(shape if shape.rank else (), usual)]


def _ragged_shapes(spec: tf.RaggedTensorSpec, leading: int, other: int) -> list[list[int]]:
    sizes = _filled(spec.shape, leading, other)
    counts = [math.prod(sizes[: axis + 1]) for axis in range(spec.ragged_rank + 1)]
    return [[counts[-1], *sizes[spec.ragged_rank + 1 :]], *([count + 1] for count in counts[:-1])]


def _row_splits(
    names: Composite, request: NamedArrays, is_even: bool, longest: int | None
) -> Iterator[tuple[str, np.ndarray]]:
    """They follow from the shapes alone, so that ids and their weights have the same rows."""
    values, *levels = names.components
    counts = [*(len(request[name]) - 1 for name in levels), len(request[values])]
    for level, (name, rows, end) in enumerate(zip(levels, counts, counts[1:])):
        splits = np.arange(rows + 1) * end // max(rows, 1)
        is_open = names.spec.shape[level + 1] is None
        if is_open and longest is not None and level == len(levels) - 1 and rows > 1:
            first = np.clip(longest, math.ceil(end / rows), end)
            splits[1:] = first + np.arange(rows) * (end - first) // (rows - 1)
        elif is_open and not is_even and end >= 2 * rows:
            splits[1:-1:2] -= 1
        yield name, splits.astype(request[name].dtype)


def _indices(count: int, dense_shape: np.ndarray, is_even: bool) -> np.ndarray:
    """Ordered indices that reach every row: spread over it, or else at its start."""
    rows, *others = map(int, dense_shape)
    width = math.prod(others)
    indices = np.zeros((count, len(dense_shape)), np.int64)
    for entry in range(count):
        position = (2 * entry + 1) * rows * width // (2 * count)
        if is_even:
            row = entry * rows // count
            position = row * width + entry - math.ceil(row * count / rows)
        for axis in reversed(range(len(dense_shape))):
            position, indices[entry, axis] = divmod(position, int(dense_shape[axis]))
    return indices


@dataclasses.dataclass
class _Values:
    """The values of one request."""

    variety: int
    style: _Style
    lengths: Lengths

    def __post_init__(self) -> None:
        self._rng = np.random.default_rng(self.variety)

    def array(self, shape: Sequence[int], dtype: tf.DType, content: Content) -> np.ndarray:
        if dtype != tf.string:
            return self._numbers(shape, dtype)
        if not (content.features or content.is_image):
            return self._texts(shape, content)
        strings = np.empty(shape, object)
        for number, index in enumerate(np.ndindex(*shape)):
            strings[index] = self._record(content, number) if content.features else self._image()
        return strings

    def _texts(self, shape: Sequence[int], content: Content) -> np.ndarray:
        """Digits are numbers to a parser, and words to a tokenizer."""
        length = self.lengths.get(Extent(content, is_text=True), 1)
        digits = np.asarray(self._rng.integers(1, 10, shape)).astype("S")
        texts = [((digit + content.separator) * length)[:length] for digit in digits.flat]
        return np.array(texts, object).reshape(shape)

    def _numbers(self, shape: Sequence[int], dtype: tf.DType) -> np.ndarray:
        """Integers are small, to suit indices and masks."""
        rng = self._rng
        values: Any
        if dtype.is_bool:
            values = rng.random(shape) < 0.7
        elif dtype.is_integer:
            low = 0 if self.variety == 1 else 1
            values = rng.integers(low, 256 if dtype == tf.uint8 else 3, shape)
        else:
            bounds = RANGES[self.variety]
            values = rng.uniform(bounds[0], bounds[1], shape) if bounds else rng.normal(size=shape)
            if dtype.is_complex:
                values = values + 1j * rng.normal(size=shape)
        return np.asarray(values).astype(dtype.as_numpy_dtype)

    def _image(self) -> bytes:
        """A JPEG file of blurred colours, which each decoder reads."""
        pixels = tf.image.resize(self._rng.uniform(0, 255, (4, 4, 3)), _IMAGE_SIZE)
        return tf.io.encode_jpeg(tf.cast(pixels, tf.uint8)).numpy()

    def _record(self, content: Content, number: int) -> bytes:
        """Without feature lists, a SequenceExample is an Example, byte for byte."""
        record = tf.train.SequenceExample()
        usual = self.style.length or 2 + number % 3
        for feature in content.features.values():
            length = self.lengths.get(Extent(feature.content, is_text=False), usual)
            # Every third record relies on the defaults, which need not be what a reader expects.
            is_plain = not (feature.content.features or feature.content.is_image)
            if feature.has_default and None not in feature.shape and is_plain and number % 3 == 2:
                continue
            if feature.is_list:
                steps = record.feature_lists.feature_list[feature.key].feature
                targets = [steps.add() for _ in range(length)]
            else:
                targets = [record.context.feature[feature.key]]
            for target in targets:
                lists = {tf.string: target.bytes_list, tf.int64: target.int64_list}
                values = self._feature(feature, length).tolist()
                lists.get(feature.dtype, target.float_list).value.extend(values)
        return record.SerializeToString(deterministic=True)

    def _feature(self, feature: Feature, length: int) -> np.ndarray:
        count = math.prod(length if size is None else size for size in feature.shape)
        if feature.dtype.is_integer and feature.shape == (None,):
            match self.style.integers:
                case "rising":
                    return np.arange(count)
                case "ones":
                    return np.ones(count, np.int64)
                case "splits":
                    return np.array([0, count])
        return self.array([count], feature.dtype, feature.content)
