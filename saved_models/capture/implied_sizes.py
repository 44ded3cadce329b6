"""Tracing with sizes left open, where a model may need facts about them that nobody stated."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import tensorflow as tf

from jax2tf._base.errors import Error, ShapeError
from jax2tf._base.shapes import BATCH, size_stem, symbolic_shapes
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import Shape
from jax2tf._compat.jax.jaxprs import dimension_terms, dimension_variables
from jax2tf._convert.open_sizes import Observed, Recorder, Trace, blame_open_sizes, observe

from .traced_model import TracedModel

# Gives the shapes of the function's arguments in each of a few requests.
type Samples = Callable[[], Sequence[Sequence[Shape]]]


class OpenSizes(NamedTuple):
    """Arguments for `symbolic_shapes`, with a specification or None for each input."""

    names: Sequence[str]
    static: Sequence[tf.TensorShape]
    specs: Sequence[str | None]
    constraints: Sequence[str]


def trace_open(
    trace: Trace[TracedModel], sizes: OpenSizes, samples: Samples, uneven: Samples
) -> tuple[list[Shape], Observed[TracedModel]]:
    """Traces on symbolic shapes, adding the facts without which the program has no meaning.

    Those are that a mask is as long as its tokens, and that a sequence fits its position table.
    When a trace fails, the two sizes that JAX last found unequal suggest one. It is added to the
    shapes or the constraints, so the saved graph refuses the sizes for which it does not hold.

    `samples` are requests that the function must take. `uneven` ones are only known to pass
    `preprocess`, so the leading sizes that they tell apart stay apart unless it needs them equal.
    """
    named = set(re.findall(r"\w+", str([sizes.specs, sizes.constraints])))
    joined, leading = _with_separate_rows(sizes, samples)
    apart, more = _with_separate_rows(sizes, lambda: [*samples(), *uneven()])
    if apart.specs != joined.specs:
        with contextlib.suppress(Exception):  # the next trace shows an error that is not ours
            return _trace_with_facts(trace, apart, samples, named, {BATCH, *more})
    return _trace_with_facts(trace, joined, samples, named, {BATCH, *leading})


def _trace_with_facts(
    trace: Trace[TracedModel],
    sizes: OpenSizes,
    samples: Samples,
    named: set[str],
    leading: set[str],
) -> tuple[list[Shape], Observed[TracedModel]]:
    stated = sizes.constraints
    while True:
        shapes, recorder = symbolic_shapes(*sizes), Recorder()
        variables = _variables(jax.tree.leaves(shapes))
        try:
            return shapes, observe(trace, shapes, recorder, with_rules=bool(variables))
        except Error:
            raise
        except Exception as error:
            pair = recorder.last_unequal
            # A batch size that meets another axis is more likely a slip than a fact.
            barred = set() if _is_seen_equal(pair, shapes, samples) else leading
            meanings = itertools.chain(
                _meanings(pair, variables - named - leading, barred),
                _meanings(pair, leading - named - barred - {BATCH}, barred),
            )
            if specs := _made_equal(shapes, pair, meanings):
                # The bounds so far may name the variable that is gone, so they are found again.
                sizes = sizes._replace(specs=specs, constraints=stated)
                continue
            if bound := _bound_to_fit(sizes.constraints, pair):
                sizes = sizes._replace(constraints=[*sizes.constraints, bound])
                continue
            blame_open_sizes(error, trace, sizes.names, shapes, recorder, samples())
            raise


def _variables(dims: Sequence[Any]) -> set[str]:
    return {name for dim in dims for name in dimension_variables(dim)}


def _text(dims: Sequence[Any]) -> str:
    return ", ".join(map(str, dims))


def _with_separate_rows(sizes: OpenSizes, samples: Samples) -> tuple[OpenSizes, set[str]]:
    """Open leading sizes are one batch, unless requests refute that. Also gives the new names."""
    shapes = symbolic_shapes(*sizes)
    batched = [index for index, shape in enumerate(shapes) if shape and str(shape[0]) == BATCH]
    batched.sort(key=lambda index: sizes.specs[index] is None)  # the user's own `batch` stays
    if len(batched) < 2 or sizes.specs[batched[-1]] is not None:
        return sizes, set()
    taken = _variables(jax.tree.leaves(shapes))
    seen = {index: tuple(sample[index][:1] for sample in samples()) for index in batched}
    names = {seen[batched[0]]: BATCH}
    specs = list(sizes.specs)
    for index in (index for index in batched if specs[index] is None):
        if seen[index] not in names:
            name = f"{size_stem(sizes.names[index])}_0"
            while name in taken or name in names.values():
                name = f"input_{name}"
            names[seen[index]] = name
        specs[index] = _text([names[seen[index]], *shapes[index][1:]])
    return sizes._replace(specs=specs), set(names.values())


def _is_seen_equal(pair: Sequence[Any], shapes: Sequence[Shape], samples: Samples) -> bool:
    def avals(shapes: Sequence[Shape]) -> list[Any]:
        return [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]

    with contextlib.suppress(ShapeError, IndexError):  # the examples do not fit the shapes
        solved = [Sizes.solve(avals(shapes), avals(sample)) for sample in samples()]
        return bool(pair and solved) and all(
            one.size(pair[0]) == one.size(pair[1]) for one in solved
        )
    return False


def _made_equal(
    shapes: Sequence[Shape],
    pair: Sequence[Any],
    meanings: Iterator[tuple[str, str]],
) -> list[str] | None:
    """The shapes with a meaning in place of its variable, if that makes the `pair` one size."""
    for name, meaning in meanings:
        scope = jax.export.SymbolicScope([f"{name} == {meaning}"])  # it rewrites what it parses
        (one, other), *rewritten = (
            jax.export.symbolic_shape(_text(dims), scope=scope) for dims in (pair, *shapes)
        )
        if one == other:
            return list(map(_text, rewritten))
    return None


def _meanings(
    pair: Sequence[Any], unnamed: set[str], barred: set[str]
) -> Iterator[tuple[str, str]]:
    """What an unnamed variable may stand for: another one, or a sum such as `ids_1 + 16`."""
    names = sorted(_variables(pair), key=lambda name: (len(name), name))
    for name in (name for name in reversed(names) if name in unnamed):
        yield from ((name, other) for other in names if other not in {name, *barred})
        (variable,) = jax.export.symbolic_shape(name, scope=pair[0].scope)
        for meaning in (variable + pair[0] - pair[1], variable + pair[1] - pair[0]):
            others = dimension_variables(meaning)
            if others and others.isdisjoint({name, *barred}) and _is_plain_sum(meaning):
                yield name, str(meaning)


def _is_plain_sum(dim: Any) -> bool:
    return all(
        coefficient > 0 and all(isinstance(factor, str) for factor in factors)
        for coefficient, factors in dimension_terms(dim)
    )


def _bound_to_fit(constraints: Sequence[str], pair: Sequence[Any]) -> str | None:
    """A further constraint that makes the two sizes in `pair` one, if there is such."""
    for bound in _bounds(pair):
        one, other = jax.export.symbolic_shape(_text(pair), constraints=[*constraints, bound])
        if one == other and bound not in constraints:
            return bound
    return None


def _bounds(dims: Sequence[Any]) -> Iterator[str]:
    """For each `min(end, limit)` that clips a slice to its table, the fact that it fits."""
    factors = [f for dim in dims for _, term in dimension_terms(dim) for f in term]
    for operation, operands in (factor for factor in factors if not isinstance(factor, str)):
        limit, end = sorted(operands, key=lambda dim: len(dimension_variables(dim)))
        if operation == "min" and not dimension_variables(limit):
            yield f"{end} <= {limit}"
        yield from _bounds(operands)
