"""The user's `tolerance` argument."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..capture.traced_signature import TracedSignature

type Tolerance = float | Mapping[str, float] | None


def accepted_errors(
    functions: Sequence[TracedSignature], tolerance: Tolerance
) -> dict[str, dict[str, float]]:
    """The absolute error that the user accepts, for the outputs that `tolerance` covers."""
    values = tolerance.values() if isinstance(tolerance, Mapping) else [tolerance]
    if tolerance is not None and not all(map(_is_error_size, values)):
        raise ValueError(
            "tolerance must be a number from 0 up, or a dict of them by the outputs' names, but "
            f"got {tolerance!r:.80}."
        )
    known = sorted({name for function in functions for name in function.outputs})
    if isinstance(tolerance, Mapping) and (unknown := [n for n in tolerance if n not in known]):
        raise ValueError(f"tolerance names {unknown[0]!r:.80}, but the outputs are {known}.")
    return {function.name: _covered(function, tolerance) for function in functions}


def _covered(function: TracedSignature, tolerance: Tolerance) -> dict[str, float]:
    if isinstance(tolerance, Mapping):
        return {name: float(tolerance[name]) for name in function.outputs if name in tolerance}
    return {
        name: float(tolerance)
        for name, spec in zip(function.outputs, jax.tree.leaves(function.results))
        if tolerance is not None and (spec.dtype.is_floating or spec.dtype.is_complex)
    }


def _is_error_size(value: Any) -> bool:
    is_number = isinstance(value, int | float | np.integer | np.floating)
    return is_number and not isinstance(value, bool) and value >= 0
