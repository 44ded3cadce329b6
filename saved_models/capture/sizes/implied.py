"""Tracing with sizes left open, where a model may need facts about them that nobody stated."""

import collections
import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from jax2tf._base.errors import Error, ShapeError
from jax2tf._base.shapes import symbolic_shapes
from jax2tf._base.sizes import Sizes
from jax2tf._compat.jax.jaxprs import dimension_variables

from ..traced_model import TracedModel

type Shapes = Sequence[tuple[Any, ...]]

# JAX's errors keep the shapes that disagree in their text alone.
_MISMATCH = re.compile(r"incompatible (shapes|reduction)|the same shape", re.IGNORECASE)
_SHAPE = re.compile(r"\(((?:[^()]|\([^()]*\))*)\)")
_SIZE = re.compile(r"[^,() ](?:[^,()]|\([^()]*\))*")
_CLIPPED = re.compile(r"min\((?:(\d+), ([^(),]+)|([^(),]+), (\d+))\)")
_PROBE_SIZES = (2, 32)


class OpenSizes(NamedTuple):
    """Arguments for `symbolic_shapes`, with a specification or None for each input."""

    names: Sequence[str]
    static: Sequence[Any]
    specs: Sequence[Any]
    constraints: Sequence[str]


def trace_open(trace: Callable[[Shapes], TracedModel], sizes: OpenSizes) -> TracedModel:
    """Traces on symbolic shapes, adding the facts without which the program has no meaning.

    Those are that a mask is as long as its tokens, and that a sequence fits its position table.
    Other sizes fail in JAX, and the saved graph refuses them.
    """
    if isinstance(sizes.constraints, str):
        sizes = sizes._replace(constraints=[sizes.constraints])
    named = set(re.findall(r"\w+", str([sizes.specs, sizes.constraints])))
    while True:
        shapes = symbolic_shapes(*sizes)
        try:
            return trace(shapes)
        except Error:
            raise
        except Exception as error:
            variables = {v for shape in shapes for dim in shape for v in dimension_variables(dim)}
            sizes, tried = _with_fact(sizes, shapes, variables - named, str(error)), sizes
            if sizes is not tried:
                continue
            is_open = isinstance(error, jax.errors.InconclusiveDimensionOperation)
            if is_open or (variables and _traces_when_fixed(trace, shapes, variables)):
                raise _explained(error, sizes.names, shapes) from error
            raise


def _with_fact(sizes: OpenSizes, shapes: Shapes, unnamed: set[str], message: str) -> OpenSizes:
    """`sizes` with what a failed broadcast or product shows, or unchanged if it shows nothing."""
    groups = [sorted(met, key=lambda text: (len(text), text)) for met in _sizes_that_meet(message)]
    for first, second in (pair for met in groups for pair in itertools.combinations(met, 2)):
        if {first, second} <= unnamed - {"batch"}:
            dims = [[first if str(d) == second else str(d) for d in shape] for shape in shapes]
            return sizes._replace(specs=list(map(", ".join, dims)))
        if (bound := _bound(first, second)) and bound not in sizes.constraints:
            return sizes._replace(constraints=[*sizes.constraints, bound])
    return sizes


def _bound(size: str, clipped: str) -> str | None:
    """The constraint under which a slice that was clipped to its table has the length `size`."""
    if not (found := _CLIPPED.search(clipped)):
        return None
    limit, end = found[1] or found[4], found[2] or found[3]
    wanted, whole = jax.export.symbolic_shape(f"{size}, {clipped.replace(found[0], end)}")
    return f"{end} <= {limit}" if wanted == whole else None


def _sizes_that_meet(message: str) -> Iterable[set[str]]:
    """Groups the sizes in an error by their letter in an einsum, or their axis from the end."""
    groups: dict[Any, set[str]] = collections.defaultdict(set)
    if _MISMATCH.search(message):
        letters = re.findall(r"[lr]hs_names=(\w+)", message)
        for index, shape in enumerate(map(_SIZE.findall, _SHAPE.findall(message))):
            labels = letters[index] if index < len(letters) else range(len(shape), 0, -1)
            for label, size in zip(labels, shape):
                groups[label].add(size)
    return groups.values()


def _traces_when_fixed(
    trace: Callable[[Shapes], TracedModel], shapes: Shapes, names: set[str]
) -> bool:
    for sizes in (Sizes(dict.fromkeys(names, size)) for size in _PROBE_SIZES):
        with contextlib.suppress(Exception):
            trace([tuple(sizes.shape(shape)) for shape in shapes])
            return True
    return False


def _explained(error: Exception, names: Sequence[str], shapes: Shapes) -> ShapeError:
    reason = str(error).partition("\n")[0].rstrip(".:")
    listed = ", ".join(f"'{name}' {shape}" for name, shape in zip(names, shapes))
    return ShapeError(
        f"fn cannot be traced with sizes left open, as in {listed}: {reason}. Fix that size in "
        "inputs, give equal sizes one name in polymorphic_shapes, or state what holds for it in "
        "polymorphic_constraints. NumPy and len() need fixed sizes; jax.numpy and .shape do not."
    )
