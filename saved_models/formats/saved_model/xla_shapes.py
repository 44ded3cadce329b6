"""Choosing the shapes that a signature's XLA form serves, from estimates of its program alone.

XLA compiles once for each shape and never frees the result, so it gets only shapes that warm-up
can cover: the declared ones and, where plain ops are much slower, a few batch sizes to pad to.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from jax2tf.primitives.program import XlaProgram

type Shape = Mapping[str, int]  # the value of each dimension variable

_MAX_DECLARED, _MAX_ADDED = 128, 16
# A server compiles each added size before it answers, which takes some milliseconds a node.
_MAX_ADDED_NODES = 10_000
# Plain ops keep an undeclared batch unless they take this many times as long as XLA would.
_WORTH_PADDING = 1.3
# The time for a padded batch over that for its exact size. Later entries need fewer sizes.
_ALLOWED_WASTE = (1.2, 1.25, 1.33, 1.5, 2, 4)
_ESTIMATED_ROWS = (1, 4, 16, 64, 256, 1024)
_SECONDS_PER_CHUNK = 50e-6  # to fill it and cut it, which padding must also win back
_VECTOR_ROWS = 8  # CPUs compute this many numbers at once


@dataclasses.dataclass(frozen=True)
class Padding:
    """How the batches that are not declared run.

    Attributes:
      batch: the dimension variable.
      added: the batch sizes that are compiled besides the declared ones.
      starts, chunks: from `starts[i]` rows up to the next start, a batch is filled to a multiple of
        `chunks[i]` rows, and XLA runs that many at a time. Where that is 0, plain ops run.
    """

    batch: str
    added: list[int]
    starts: list[int]
    chunks: list[int]


@dataclasses.dataclass(frozen=True)
class XlaShapes:
    declared: list[Shape]
    padding: Padding | None

    @property
    def compiled(self) -> list[Shape]:
        if self.padding is None:
            return self.declared
        return [*self.declared, *({self.padding.batch: rows} for rows in self.padding.added)]


def choose(
    program: XlaProgram,
    declared: Sequence[Shape],
    pays: Callable[[Shape], bool],
    batch: str | None,
    *,
    may_split: bool = True,
) -> XlaShapes | None:
    """None if XLA serves nothing. `batch` is the only variable, if a batch may be padded."""
    declared = declared[:_MAX_DECLARED]
    served = [shape for shape in declared if pays(shape)]
    padding = None
    if batch is not None:
        refused = [shape[batch] for shape in declared if shape not in served]
        sizes = [shape[batch] for shape in served]
        padding = _padding(program, batch, sizes, refused, may_split)
    return XlaShapes(served, padding) if served or padding else None


def _padding(
    program: XlaProgram,
    batch: str,
    served: Sequence[int],
    refused: Collection[int],
    may_split: bool,
) -> Padding | None:
    points = sorted({*_ESTIMATED_ROWS, max([1, *served, *refused])})
    rows = np.arange(points[-1] + 1)  # each array below has an entry for each of these
    estimates = np.array([program.seconds({batch: n}) for n in points])
    plain, exact = (np.interp(rows, points, column) for column in estimates.T)
    pays = (plain > _WORTH_PADDING * exact) & (plain > exact + _SECONDS_PER_CHUNK)
    wanted = pays & (rows > 0) & ~np.isin(rows, list(refused))
    if not (wanted & ~np.isin(rows, served)).any():
        return None
    most = min(_MAX_ADDED, _MAX_ADDED_NODES // max(program.length, 1))
    for waste in _ALLOWED_WASTE:
        is_apt = functools.partial(_is_apt, exact, waste, may_split)
        sizes = _covering(is_apt, wanted, served, refused)
        if len(sizes) <= len(served) + most:
            break
    seconds = np.array([np.where(is_apt(rows, n), _seconds(exact, rows, n), np.inf) for n in sizes])
    chunks = np.array(sizes)[seconds.argmin(axis=0)]
    chunks[~wanted | (seconds.min(axis=0) >= plain)] = 0
    chunks = np.append(chunks, max(sizes) if may_split and pays[-1] else 0)  # for larger batches
    if not chunks.any():
        return None
    added = sorted(size for size in sizes[len(served) :] if size in chunks)
    starts = np.flatnonzero(np.diff(chunks, prepend=-1))
    return Padding(batch, added, starts.tolist(), chunks[starts].tolist())


def _covering(
    is_apt: Callable[..., np.ndarray],
    wanted: np.ndarray,
    served: Sequence[int],
    refused: Collection[int],
) -> list[int]:
    """`served`, and then enough sizes that one of them is apt for each wanted batch."""
    rows, sizes, lacking = np.arange(len(wanted)), list(served), wanted.copy()
    for size in sizes:
        lacking &= ~is_apt(rows, size)
    while lacking.any():
        first = int(lacking.argmax())
        larger = np.setdiff1d(rows[first:], list(refused))
        options = larger[is_apt(first, larger)]
        whole_vectors = options[options % _VECTOR_ROWS == 0]
        sizes.append(int(whole_vectors[-1] if whole_vectors.size else options[-1]))
        lacking &= ~is_apt(rows, sizes[-1])
    return sizes


def _is_apt(
    exact: np.ndarray, waste: float, may_split: bool, rows: np.ndarray | int, size: np.ndarray | int
) -> np.ndarray:
    """Rows may cost more than the estimate says, so their number is bounded as well."""
    computed = -(-rows // size) * size
    has_few_copies = computed < waste * rows + _VECTOR_ROWS
    fits = may_split | np.less_equal(rows, size)
    return fits & has_few_copies & (_seconds(exact, rows, size) <= waste * exact[rows])


def _seconds(exact: np.ndarray, rows: np.ndarray | int, size: np.ndarray | int) -> np.ndarray:
    count = -(-rows // size)
    return count * (exact[size] + (count > 1) * _SECONDS_PER_CHUNK)
