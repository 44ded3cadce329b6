"""How far a model in a lower precision is from JAX, and whether it is of use. Needs no JAX."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax2tf._base.errors import VerificationError
from jax2tf._base.types import NamedArrays

from ..store.records import Case
from .compare import check_output, differing, distance, is_inexact, magnitudes

# Scores are ruined if the top of this share of their rows moves, and not just between near ties.
_RUINOUS_REORDERING = 0.25
# A mask is at least this large, or this far below zero, and this many times any other element.
_LEAST_MASK, _LEAST_NEGATIVE_MASK, _MASK_GAP = 5e3, 90, 30


class Reduction(NamedTuple):
    """A lower precision that the user asked for."""

    argument: str  # as the user wrote it
    advice: str  # what to try if it ruins the model
    ruinous_error: float  # the relative error from which it does
    ruinous_changes: float = 0.05  # and the share of changed labels

    def for_stand_ins(self) -> Reduction:
        """Made-up inputs may lose much more than the user's own, which have passed."""
        return self._replace(ruinous_error=0.5, ruinous_changes=0.5)


class Accuracy(NamedTuple):
    """Each figure is that of the output which suffers most, or None if no output has one."""

    relative_error: float | None = None
    changed_labels: float | None = None

    def worst_with(self, other: Accuracy) -> Accuracy:
        return Accuracy(*(a if a is None or b is None else max(a, b) for a, b in zip(self, other)))


class LayerError(NamedTuple):
    """What quantizing one layer alone does to the outputs."""

    layer: str  # its weight or module path, and its source line
    error: float  # relative to the outputs' spread
    stored: str  # what the file does with it, such as "int8" or "kept in float16"

    def __str__(self) -> str:
        return f"{self.error:.1%} from {self.layer} ({self.stored})"


def masking_values(array: np.ndarray) -> np.ndarray:
    """Where values such as -1e9 stand so far above the rest that they would hide its errors."""
    if not array.size or (array.dtype.kind == "f" and _is_ordinary(array)):
        return np.broadcast_to(False, array.shape)
    sizes = magnitudes(array)
    masks = _far_above_the_rest(sizes, sizes >= _LEAST_MASK)
    if np.iscomplexobj(array):
        return masks
    is_low = (array < 0) & (sizes >= _LEAST_NEGATIVE_MASK)
    return masks | _far_above_the_rest(sizes, masks | is_low)


def _far_above_the_rest(sizes: np.ndarray, is_large: np.ndarray) -> np.ndarray:
    rest = sizes.max(initial=0, where=~is_large)
    has_gap = sizes.min(initial=np.inf, where=is_large) > _MASK_GAP * rest
    return is_large & (has_gap and not is_large.all())


def _is_ordinary(array: np.ndarray) -> bool:
    return bool(array.min() > -_LEAST_NEGATIVE_MASK and array.max() < _LEAST_MASK)


@dataclasses.dataclass
class _Damage:
    """Totals for one output, over all of the examples."""

    is_float: bool
    error: float = 0.0
    size: float = 0.0
    spread: float = 0.0  # of each row around its own mean
    values: int = 0
    labels: int = 0  # or rows of scores
    changed: int = 0

    def add(self, got: np.ndarray, want: np.ndarray) -> None:
        errors = distance(got, want)
        if not self.is_float:
            self.labels, self.changed = self.labels + want.size, self.changed + int(errors.sum())
            return
        sizes = magnitudes(want)
        is_mask = masking_values(want) & (errors <= 0.01 * sizes)
        counts = ~is_mask & np.isfinite(want)
        self.error += errors.sum(where=~is_mask)
        self.size += sizes.sum(where=counts)
        self.values += int(counts.sum())
        if want.ndim > 1 and want.shape[-1] > 1 and want.size and not np.iscomplexobj(want):
            got, want = got.astype(np.float64), want.astype(np.float64)
            means = want.sum(-1, where=counts) / np.maximum(counts.sum(-1), 1)
            self.spread += abs(want - means[..., None]).sum(where=counts)
            chosen = np.take_along_axis(want, got.argmax(-1, keepdims=True), -1)[..., 0]
            self.labels += chosen.size
            self.changed += int((chosen < want.max(-1)).sum())

    @property
    def relative_error(self) -> float:
        """mean |got - want| / mean |want|, where an output of zeros counts as one of 0.01."""
        return float(self.error / (self.size or 0.01 * max(self.values, 1)))

    @property
    def changed_share(self) -> float:
        return self.changed / max(self.labels, 1)

    def complaint(self, reduction: Reduction, accepted_changes: float | None) -> str | None:
        changes = f"{self.changed} of {self.labels}"
        if not self.is_float:
            if accepted_changes is None:  # One near tie says nothing, unless it is all.
                allowed = max(reduction.ruinous_changes * self.labels, min(1, self.labels - 1))
            else:
                allowed = accepted_changes * self.labels
            if self.changed > allowed:
                return f"has {self.changed_share:.0%} of its values changed ({changes})"
        elif math.isinf(self.error):
            return "differs from JAX in where it holds NaN or infinities"
        elif self.relative_error > reduction.ruinous_error:
            return f"is off by {self.relative_error:.0%} on average"
        elif self._is_reordered():
            return f"has another largest element in {changes} rows"
        return None

    def _is_reordered(self) -> bool:
        are_many = self.changed > max(1, _RUINOUS_REORDERING * self.labels)
        return are_many and self.error > _RUINOUS_REORDERING * self.spread


def check_reduced(
    cases: Sequence[Case], answers: Sequence[NamedArrays], reduction: Reduction
) -> Accuracy:
    """Raises if the answers of a model in a lower precision are ruined.

    The cases get the slack to pass again on a machine that rounds differently.
    """
    damages: dict[tuple[str, str], _Damage] = {}
    accepted: dict[tuple[str, str], float] = {}
    for case, outputs in zip(cases, answers, strict=True):
        differing(case, outputs)
        for name, want in case.expected.items():
            if case.is_free(name):  # it is random, or the user has exempted it
                continue
            key, got, is_float = (case.signature, name), outputs[name], is_inexact(want.dtype)
            damages.setdefault(key, _Damage(is_float)).add(got, want)
            errors = distance(got, want)
            if name in case.slack:  # the user has set its tolerance
                accepted[key] = float(case.slack[name])
            if not is_float:
                case.changes[name] = _allowed_changes(int(errors.sum()), errors.size)
            elif key in accepted:
                check_output(case, name, got, reduction.advice)
            else:
                case.slack[name] = np.asarray(4 * errors.max(initial=0))
    for key, damage in damages.items():
        if damage.is_float and key in accepted:
            continue
        if complaint := damage.complaint(reduction, accepted.get(key)):
            raise VerificationError(
                f"{reduction.argument} ruins this model: output '{key[1]}' of signature "
                f"'{key[0]}' {complaint}. {reduction.advice}"
            )
    floats = [damage for damage in damages.values() if damage.is_float]
    labels = [damage for damage in damages.values() if not damage.is_float] or floats
    return Accuracy(
        max((damage.relative_error for damage in floats), default=None),
        max((damage.changed_share for damage in labels if damage.labels), default=None),
    )


def _allowed_changes(changed: int, size: int) -> int:
    """Another machine decides other near ties, but about as few."""
    expected = 2 * changed + math.ceil(size / 100)
    return max(changed, min(expected, size // 2))
