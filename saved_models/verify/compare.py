"""Deciding whether a model's outputs are JAX's. Needs no JAX."""

from collections.abc import Iterable, Sequence

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from jax2tf._base.errors import VerificationError
from jax2tf._base.types import NamedArrays

from ..store.records import Case

# By the least precise float that an output is computed in.
TOLERANCES = {"float64": 1e-8, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
# An element may be off by this many times what nudging the operands did to JAX's own value.
_NOISE_MARGIN = 16


def never_compared(cases: Iterable[Case]) -> list[tuple[str, str]]:
    """The signatures' outputs about whose values these cases say nothing."""
    compared: dict[tuple[str, str], bool] = {}
    for case in cases:
        for name, want in case.expected.items():
            has_numbers = not is_inexact(want.dtype) or not want.size or np.isfinite(want).any()
            is_telling = has_numbers and not case.is_free(name) and name not in case.from_nan
            key = case.signature, name
            compared[key] = bool(compared.get(key) or is_telling)
    return [key for key, is_compared in compared.items() if not is_compared]


def has_nan(array: np.ndarray) -> bool:
    return is_inexact(array.dtype) and bool(np.isnan(array).any())


def is_inexact(dtype: DTypeLike) -> bool:
    try:
        ml_dtypes.finfo(dtype)
    except ValueError:
        return False
    return True


def widen(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def distance(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """Elementwise error: 0 between equal values, NaN included, and 1 between discrete ones."""
    if not is_inexact(want.dtype):
        return np.asarray(got != want, np.float64)
    got, want = widen(got), widen(want)
    with np.errstate(all="ignore"):
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        return np.where(same, 0.0, np.nan_to_num(abs(got - want), nan=np.inf, posinf=np.inf))


def magnitudes(array: np.ndarray) -> np.ndarray:
    return np.nan_to_num(abs(widen(array)), nan=0.0, posinf=0.0)


def wrong_elements(case: Case, name: str, got: np.ndarray) -> np.ndarray:
    want = case.expected[name]
    allowed = case.slack.get(name, 0.0)
    if is_inexact(want.dtype):
        sizes = magnitudes(want)
        allowed = allowed + case.tolerances[name] * (sizes + _typical(sizes))
    wrong = distance(got, want) > allowed
    return wrong & (wrong.sum() > case.changes.get(name, 0))


def differing(case: Case, outputs: NamedArrays) -> list[str]:
    """The outputs that are out of tolerance. A wrong name, dtype or shape raises at once."""
    for name, want in case.expected.items():
        got = outputs.get(name)
        if got is None or (got.dtype, got.shape) != (want.dtype, want.shape):
            found = "is missing" if got is None else f"is {got.dtype}{list(got.shape)}"
            raise VerificationError(
                f"{_subject(case, name)} {found}, but JAX gives {want.dtype}{list(want.shape)}."
            )
    return [name for name in case.expected if wrong_elements(case, name, outputs[name]).any()]


def check(case: Case, outputs: NamedArrays, advice: str = "") -> float:
    """Returns the largest absolute error of the float outputs, or raises if an output is wrong."""
    for name in differing(case, outputs):
        check_output(case, name, outputs[name], advice)
    return largest_error(case, outputs)


def check_output(case: Case, name: str, got: np.ndarray, advice: str) -> None:
    want, wrong = case.expected[name], wrong_elements(case, name, got)
    if wrong.any():
        worst = np.unravel_index(np.argmax(np.where(wrong, distance(got, want), -1)), wrong.shape)
        raise VerificationError(
            f"{_subject(case, name)} differs from JAX in {wrong.sum()} of {wrong.size} elements: "
            f"at {list(map(int, worst))} it is {got[worst]!s:.80}, where JAX gives "
            f"{want[worst]!s:.80}. {advice}".rstrip()
        )


def largest_error(case: Case, outputs: NamedArrays) -> float:
    errors = [
        distance(outputs[name], want)
        for name, want in case.expected.items()
        if is_inexact(want.dtype) and not case.is_free(name)
    ]
    return max((float(e.max(initial=0, where=np.isfinite(e))) for e in errors), default=0.0)


def noise_slack(case: Case, names: Sequence[str], nudged: Iterable[NamedArrays]) -> NamedArrays:
    """The slack that outputs deserve, given JAX's answers with slightly changed operands."""
    noise = {name: np.zeros(case.expected[name].shape) for name in names}
    for outputs in nudged:
        for name in names:
            if outputs[name].shape == noise[name].shape:
                moved = distance(outputs[name], case.expected[name])
                # A nudge across the edge of a function's domain says nothing about rounding.
                noise[name] = np.maximum(noise[name], np.where(np.isfinite(moved), moved, 0))
    for name in names:
        if is_inexact(case.expected[name].dtype):
            # What is left after cancellation takes few values, so an element may not move.
            floor = min(noise[name].max(initial=0), case.tolerances[name] / 100)
            noise[name] = np.maximum(noise[name], floor)
    return {name: np.asarray(_NOISE_MARGIN * moved) for name, moved in noise.items()}


def _typical(sizes: np.ndarray) -> float:
    """The scale that rounding errors follow. Masking values such as -1e9 do not raise it."""
    nonzero = sizes[sizes > 0]
    if not nonzero.size:
        return 1e-2
    return float(min(nonzero.mean(), max(1.0, 100 * np.quantile(nonzero, 0.1, method="lower"))))


def _subject(case: Case, name: str) -> str:
    shapes = ", ".join(f"{key}{list(value.shape)}" for key, value in case.inputs.items())
    return f"for inputs ({shapes}), output '{name}' of signature '{case.signature}'"
