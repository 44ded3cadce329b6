"""Telling a function that needs fixed sizes from one that is wrong at any size."""

import contextlib
import functools
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf
from jax.extend import core

from ..._base.errors import ShapeError, first_line
from ..._base.jaxprs import argument_specs
from ..._base.sizes import Sizes
from ..._base.types import Shape
from ..._compat.jax.high_level import expanded
from ..._compat.jax.jaxprs import source_line
from .recorder import Recorder, Trace, blamed_line
from .search import SizeSearch

# 60 has many divisors.
_EQUAL_SIZES = (2, 1, 32, 60)


class _ExpansionError(Exception):
    """JAX fails in its own definition of a function, after the user's code has returned."""

    def __init__(self, cause: Exception, line: str) -> None:
        super().__init__(first_line(cause))
        self.add_note(f"JAX cannot lower the operation at {line}.")
        self.line = line


def expanded_or_located(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """`expanded(jaxpr)`, with an error that knows the line at fault."""
    try:
        return expanded(jaxpr)
    except Exception as error:
        if nested := _failing(jaxpr):
            raise _ExpansionError(error, source_line(*reversed(nested))) from error
        raise


def _failing(*jaxprs: core.Jaxpr) -> list[core.JaxprEqn]:
    """The first equation that cannot be expanded, and then those within it that are the cause."""
    for eqn in (eqn for jaxpr in jaxprs if jaxpr.is_high for eqn in jaxpr.eqns):
        try:
            alone = functools.partial(
                eqn.primitive.bind, **eqn.primitive.get_bind_params(eqn.params)
            )
            expanded(jax.make_jaxpr(alone)(*argument_specs([var.aval for var in eqn.invars])))
        except Exception:
            return [eqn, *_failing(*core.jaxprs_in_params(eqn.params))]
    return []


def blame_open_sizes(
    error: Exception,
    trace: Trace[Any],
    names: Sequence[str],
    shapes: Sequence[Shape],
    recorder: Recorder,
    samples: Sequence[Sequence[Shape]] = (),
) -> None:
    """Raises a ShapeError if `trace` failed on `shapes` only because some of their sizes are open.

    That is so if it succeeds on a sample, or on other fixed sizes.
    """
    if not any(map(jax.export.is_symbolic_dim, jax.tree.leaves(shapes))):
        return
    if not isinstance(error, jax.errors.InconclusiveDimensionOperation):
        fixed = dict.fromkeys(map(tuple, [*samples[:1], *_fixed_shapes(shapes, recorder)]))
        if not any(_succeeds(trace, candidate) for candidate in fixed):
            return
    if isinstance(error, _ExpansionError):
        line: str | None = error.line
    else:
        line = blamed_line(list(traceback.walk_tb(error.__traceback__)))
    subject = f"the code at {line}" if line else "fn"
    listed = ", ".join(f"'{name}' {shape}" for name, shape in zip(names, shapes))
    raise ShapeError(
        f"{subject} cannot be traced with sizes left open, as in {listed}: "
        f"{first_line(error).rstrip('.:')}. Fix that size in its tf.TensorSpec, give equal sizes "
        "one name in polymorphic_shapes, or state what holds for it in polymorphic_constraints. "
        "NumPy and len() need fixed sizes; jax.numpy and .shape do not."
    ) from error


def _fixed_shapes(shapes: Sequence[Shape], recorder: Recorder) -> Iterator[list[Shape]]:
    """All sizes equal, and then each of the last sizes that JAX wanted a number for."""
    avals = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    search = SizeSearch(avals, [tf.TensorShape(None)] * len(shapes))
    choices = [dict.fromkeys(search.names, size) for size in _EQUAL_SIZES]
    wanted = [[question] for question in reversed(recorder.last_wanted)]
    choices += filter(None, (search.near(2, 1, *also) for also in [*wanted, []]))
    for values in choices:
        with contextlib.suppress(ZeroDivisionError):
            yield [tuple(Sizes(values).shape(shape)) for shape in shapes]


def _succeeds(trace: Trace[Any], shapes: Sequence[Shape]) -> bool:
    try:
        trace(shapes)
    except Exception:
        return False
    return True
