"""The requests that a model is verified on: the user's own, or made-up ones of several sizes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from jax2tf._base.errors import ShapeError
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import NamedArrays, PyTree, Shape
from jax2tf._convert.open_sizes import SizeSearch

from ..capture.parameters import is_array
from ..capture.signature import MAX_EXAMPLES
from ..capture.traced_signature import TracedSignature
from ..store.folder import brief
from ..store.tensors import to_array

# For a leading size, and for the first of the others. Unequal sizes show a confused axis.
_PREFERRED_SIZES = ((1, 5), (3, 8))
# The floats of each variety of made-up request. The first suits logarithms and roots, and the
# second is normally distributed.
_RANGES = ((0.1, 0.9), None, (1.1, 4), (10, 30), (1000, 3000), (-0.9, -0.1), (-30, -10))
_IMAGE_DECODERS = {"DecodeImage", "DecodeJpeg", "DecodePng"}
_IMAGE_SIZE = (240, 256)


class _Added(dict[str, np.ndarray]):
    """A request that is verified besides the user's examples, but that no client need send."""


def requests(function: TracedSignature) -> list[NamedArrays]:
    """At least two requests, of different batch sizes if the signature allows that."""
    examples = function.signature.examples
    if examples is None:
        return [
            made_up(function, _usual_shapes(function, *sizes), variety)
            for variety, sizes in enumerate(_PREFERRED_SIZES)
        ]
    if is_array(examples):
        raise TypeError("examples is an array, but must list whole requests. Pass [(x,)].")
    given = []
    for index, example in enumerate(examples):
        if index == MAX_EXAMPLES:
            raise ValueError(f"examples has more than {MAX_EXAMPLES} entries. A few are enough.")
        given.append(_from_example(function, example, f"examples[{index}]"))
    if not given:
        raise ValueError("examples is empty. Leave it out, or give a tuple of arguments in a list.")
    sizes = {row_count(function, request) for request in given}
    if len(sizes) == 1 and (rows := sizes.pop()):
        other = with_rows(function, given[0], 1 if rows > 1 else 2)
        if rows == 1 and len(given) > 1 and _shapes(given[0]) == _shapes(given[1]):
            for name in batched_inputs(function):
                other[name][1:] = given[1][name]
        if is_accepted(function, other):
            given.append(_Added(other))
    return given


def _shapes(request: NamedArrays) -> list[tuple[int, ...]]:
    return [array.shape for array in request.values()]


def declared(
    function: TracedSignature, verified: Sequence[NamedArrays], buckets: Sequence[int]
) -> Iterator[tuple[dict[str, int], NamedArrays]]:
    """The shapes that clients are known to send, each as dimension variables and a request.

    They are a fixed shape, or those of the examples, also with 1 row and with each bucket's.
    """
    known = [request for request in verified if not isinstance(request, _Added)]
    if is_made_up := function.signature.examples is None:
        known = known[:1]
    seen: list[dict[str, int]] = []
    for request in {tuple(_shapes(request)): request for request in known}.values():
        rows = row_count(function, request)
        counts = [1, *buckets] if rows else []
        variants = [with_rows(function, request, count) for count in counts]
        # A server that batches refuses a warm-up request above its largest bucket.
        if not (rows and (is_made_up or rows > max(buckets, default=rows))):
            variants.insert(0, request)
        for variant in variants:
            sizes = sizes_of(function, variant)
            if sizes is None or sizes in seen or 0 in sizes.values():
                continue
            if not is_made_up or len(sizes) <= bool(rows):  # any other size is made up too
                seen.append(sizes)
                yield sizes, variant


def undeclared(
    function: TracedSignature, request: NamedArrays, taken: Sequence[NamedArrays], limit: int
) -> list[NamedArrays]:
    """`request` with the fewest rows, up to `limit`, that none of `taken` has, if there is such."""
    counts = {row_count(function, other) for other in taken}
    rows = next(n for n in itertools.count(1) if n not in counts)
    if rows > limit or not row_count(function, request):
        return []
    resized = with_rows(function, request, rows)
    return [resized] if is_accepted(function, resized) else []


def sizes_of(function: TracedSignature, request: NamedArrays) -> dict[str, int] | None:
    """The dimension variables of a request, or None if the signature refuses it."""
    try:
        with function.restoring_variables():
            operands = function.operands([tf.constant(array) for array in request.values()])
    except tf.errors.OpError:
        return None
    return dict(sorted(Sizes.solve(function.avals, operands).variables.items()))


def for_warmup(
    function: TracedSignature, verified: list[NamedArrays], buckets: Sequence[int]
) -> list[NamedArrays]:
    """A request for each shape that clients are known to send, or else the smallest one."""
    chosen = verified[:1] if function.signature.examples is None else verified
    if not buckets:
        return chosen
    usable = [request for request in chosen if row_count(function, request)]
    return [with_rows(function, request, size) for request in usable for size in buckets]


def batched_inputs(function: TracedSignature) -> list[str]:
    return [
        name
        for (name, spec), aval in zip(function.inputs.items(), function.input_avals)
        if aval.shape and spec.shape[0] is None and jax.export.is_symbolic_dim(aval.shape[0])
    ]


def row_count(function: TracedSignature, request: NamedArrays) -> int | None:
    """The request's batch size, if it has just one."""
    sizes = {len(request[name]) for name in batched_inputs(function)}
    return sizes.pop() if len(sizes) == 1 else None


def with_rows(function: TracedSignature, request: NamedArrays, rows: int) -> NamedArrays:
    """The request with its batch cut or repeated to `rows`. Repeats differ where that is safe."""
    resized = dict(request)
    for name in batched_inputs(function):
        array = request[name]
        resized[name] = np.take(array, range(rows), axis=0, mode="wrap")
        if function.standalone.checks:  # which other values may fail
            continue
        repeats = resized[name][len(array) :]
        if array.dtype.kind == "f":
            repeats *= 0.75
        elif array.ndim > 1 and not function.preprocess:
            repeats[...] = np.roll(repeats, 1, axis=1)
    return resized


def is_accepted(function: TracedSignature, request: NamedArrays) -> bool:
    return sizes_of(function, request) is not None


def _from_example(function: TracedSignature, example: PyTree, label: str) -> NamedArrays:
    tree: Any = jax.tree.structure(function.arguments)
    if len(function.arguments) == 1 and not _lists_the_argument(function.arguments[0], example):
        example = (example,)
    try:
        leaves = tree.flatten_up_to(tuple(example) if type(example) is list else example)
    except ValueError:
        raise ValueError(
            f"{label} does not have the structure of inputs. Each example is a tuple with one "
            f"value for each argument, here for {list(function.inputs)}."
        ) from None
    request = {}
    for (name, spec), leaf in zip(function.inputs.items(), leaves):
        request[name] = array = _as_array(leaf, spec.dtype, f"'{name}' in {label}")
        if not spec.shape.is_compatible_with(array.shape):
            raise ShapeError(
                f"'{name}' in {label} has shape {array.shape}, but inputs gives it {spec.shape}."
            )
    return request


def _lists_the_argument(spec: PyTree[tf.TensorSpec], example: PyTree) -> bool:
    """Whether the example of a lone argument is `(x,)` or `[x]`, rather than `x` itself."""
    if type(example) is list and len(example) == 1 and isinstance(spec, tf.TensorSpec):
        return len(getattr(example[0], "shape", ())) == spec.shape.rank
    return type(example) is tuple


def _as_array(value: Any, dtype: tf.DType, label: str) -> np.ndarray:
    try:
        if dtype == tf.string:
            return to_array(tf.convert_to_tensor(value, dtype))
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        converted = array.astype(dtype.as_numpy_dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{label} is no {dtype.name} array: {brief(error)}") from None
    if not (dtype.is_floating or dtype.is_complex) and np.any(converted != array):
        raise ValueError(f"{label} has values that are no {dtype.name}.")
    return converted


def made_up(
    function: TracedSignature, shapes: Sequence[Sequence[int]], variety: int
) -> NamedArrays:
    """A request of these shapes that owes nothing to the user's data."""
    rng = np.random.default_rng(variety)
    decodes = function.preprocess and function.preprocess.summary.op_types & _IMAGE_DECODERS
    request = {}
    for (name, spec), shape in zip(function.inputs.items(), shapes):
        if decodes and spec.dtype == tf.string:
            request[name] = _images(rng, shape)
        else:
            request[name] = _values(rng, shape, spec.dtype, variety)
    return request


def in_other_ranges(function: TracedSignature, request: NamedArrays) -> Iterator[NamedArrays]:
    """Made-up requests like this one, for functions that the usual values are no use to."""
    for variety in range(len(_PREFERRED_SIZES), len(_RANGES)):
        yield made_up(function, _shapes(request), variety)


def like(function: TracedSignature, request: NamedArrays) -> list[NamedArrays]:
    """Requests of the same shapes, in each range that we make up."""
    others = [made_up(function, _shapes(request), variety) for variety in range(len(_RANGES))]
    others.append({name: _blank(array) for name, array in request.items()})
    return [other for other in others if is_accepted(function, other)]


def is_added(request: NamedArrays) -> bool:
    return isinstance(request, _Added)


def stand_ins(function: TracedSignature, examples: Sequence[NamedArrays]) -> list[NamedArrays]:
    """Made-up requests of the examples' shapes, or none if `preprocess` refuses them."""
    distinct = list(dict.fromkeys(tuple(_shapes(request)) for request in examples))
    if len(distinct) == 1:
        distinct *= 2  # the second shows how the first changed the state
    found: list[NamedArrays] = []
    for index, shapes in enumerate(distinct):
        candidates = [made_up(function, shapes, variety) for variety in (min(index, 1), 0)]
        candidates.append({name: _blank(array) for name, array in candidates[0].items()})
        found += itertools.islice((r for r in candidates if is_accepted(function, r)), 1)
    return found


def _blank(array: np.ndarray) -> np.ndarray:
    return np.full_like(array, b"" if array.dtype.hasobject else 0)


def _usual_shapes(function: TracedSignature, leading: int, other: int) -> list[list[int]]:
    avals = function.input_avals
    if function.preprocess:
        return [_filled(aval.shape, leading, other) for aval in avals]
    static_shapes = [spec.shape for spec in function.inputs.values()]
    values = SizeSearch(avals, static_shapes).near(leading, other)
    if values is None:
        raise ShapeError(
            "found no input sizes that meet polymorphic_shapes and polymorphic_constraints. "
            "Pass examples that do."
        )
    return [Sizes(values).shape(aval.shape) for aval in avals]


def _filled(shape: Shape, leading: int, other: int) -> list[int]:
    usual = itertools.chain([leading], itertools.repeat(other))
    return [n if jax.export.is_symbolic_dim(size) else size for size, n in zip(shape, usual)]


def _images(rng: np.random.Generator, shape: Sequence[int]) -> np.ndarray:
    """JPEG files of blurred colours, which each of those ops reads."""
    files = np.empty(shape, object)
    for index in np.ndindex(*shape):
        pixels = tf.image.resize(rng.uniform(0, 255, (4, 4, 3)), _IMAGE_SIZE)
        files[index] = tf.io.encode_jpeg(tf.cast(pixels, tf.uint8)).numpy()
    return files


def _values(
    rng: np.random.Generator, shape: Sequence[int], dtype: tf.DType, variety: int
) -> np.ndarray:
    """Integers are small, to suit indices and masks."""
    if dtype == tf.string:  # digits are numbers to a parser, and words to a tokenizer
        return np.asarray(rng.integers(1, 10, shape)).astype("S").astype(object)
    values: Any
    if dtype.is_bool:
        values = rng.random(shape) < 0.7
    elif dtype.is_integer:
        low = 0 if variety == 1 else 1
        values = rng.integers(low, 256 if dtype == tf.uint8 else 3, shape)
    else:
        bounds = _RANGES[variety]
        values = rng.uniform(bounds[0], bounds[1], shape) if bounds else rng.normal(size=shape)
        if dtype.is_complex:
            values = values + 1j * rng.normal(size=shape)
    return np.asarray(values).astype(dtype.as_numpy_dtype)
