"""The requests that a model is verified on: the user's own, or made-up ones of several sizes."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np
import tensorflow as tf

from jax2tf._base.errors import ShapeError
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import NamedArrays
from jax2tf._convert.open_sizes import SizeSearch

from ..capture.clients.composites import holds_composite
from ..capture.clients.made_up import RANGES, USUAL_SIZES, Extent
from ..capture.traced_signature import TracedSignature


class _Added(dict[str, np.ndarray]):
    """A request that is verified besides the user's examples, but that no client need send."""


def requests(function: TracedSignature) -> list[NamedArrays]:
    """At least two requests, of different batch sizes if the signature allows that."""
    if function.examples is None:
        return [_usual(function, variety) for variety in range(len(USUAL_SIZES))]
    given = list(function.examples)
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
    """The inputs whose rows can be cut or repeated. A ragged or sparse input ties them all."""
    if holds_composite(function.arguments):
        return []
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


def in_other_ranges(function: TracedSignature, request: NamedArrays) -> Iterator[NamedArrays]:
    """Made-up requests like this one, for functions that the usual values are no use to."""
    for variety in range(len(USUAL_SIZES), len(RANGES)):
        yield function.made_up.like(request, variety)


def like(function: TracedSignature, request: NamedArrays) -> list[NamedArrays]:
    """Requests of the same shapes, in each range that we make up."""
    others = [function.made_up.like(request, variety) for variety in range(len(RANGES))]
    others.append({name: _blank(array) for name, array in request.items()})
    return [other for other in others if is_accepted(function, other)]


def is_added(request: NamedArrays) -> bool:
    return isinstance(request, _Added)


def stand_ins(function: TracedSignature, examples: Sequence[NamedArrays]) -> list[NamedArrays]:
    """Made-up requests of the examples' shapes, or none if `preprocess` refuses them."""
    distinct = list({tuple(_shapes(request)): request for request in examples}.values())
    if len(distinct) == 1:
        distinct *= 2  # the second shows how the first changed the state
    found: list[NamedArrays] = []
    for index, example in enumerate(distinct):
        candidates = [function.made_up.like(example, variety) for variety in (min(index, 1), 0)]
        candidates.append({name: _blank(array) for name, array in candidates[0].items()})
        accepted = next((r for r in candidates if is_accepted(function, r)), None)
        if function.preprocess:
            wanted = sizes_of(function, example)
            if wanted and (accepted is None or sizes_of(function, accepted) != wanted):
                accepted = _as_long_as(function, example, wanted, min(index, 1)) or accepted
        if accepted is not None:
            found.append(accepted)
    return found


def _as_long_as(
    function: TracedSignature, example: NamedArrays, wanted: dict[str, int], variety: int
) -> NamedArrays | None:
    """A made-up request whose texts and rows are so long that `preprocess` gives `wanted` sizes."""
    extents = function.made_up.extents
    lengths = dict.fromkeys(extents, 1)
    limit = 2 * max(wanted.values()) + 1  # a word and its separator

    def request(group: Sequence[Extent], length: int) -> NamedArrays:
        return function.made_up.like(example, variety, lengths | dict.fromkeys(group, length))

    def is_enough(group: Sequence[Extent], length: int) -> bool:
        sizes = sizes_of(function, request(group, length))
        if sizes is None or sizes == wanted:
            return True
        return any(sizes[name] > size for name, size in wanted.items())

    # First all together, since ids and their weights must keep one length.
    for group in [extents, *([extent] for extent in extents)] if extents else []:
        options = range(lengths[group[0]], limit + 1)
        if not is_enough(group, limit):
            continue
        index = bisect.bisect_left(options, True, key=functools.partial(is_enough, group))
        if sizes_of(function, found := request(group, options[index])) == wanted:
            return found
        lengths |= dict.fromkeys(group, options[max(index - 1, 0)])
    return None


def _blank(array: np.ndarray) -> np.ndarray:
    return np.full_like(array, b"" if array.dtype.hasobject else 0)


def _usual(function: TracedSignature, variety: int) -> NamedArrays:
    if function.preprocess:
        return function.made_up.usual(variety)
    static_shapes = [spec.shape for spec in function.inputs.values()]
    values = SizeSearch(function.avals, static_shapes).near(*USUAL_SIZES[variety])
    if values is None:
        raise ShapeError(
            "found no input sizes that meet polymorphic_shapes and polymorphic_constraints. "
            "Pass examples that do."
        )
    shapes = [Sizes(values).shape(aval.shape) for aval in function.avals]
    return function.made_up.of_shapes(shapes, variety, {})
