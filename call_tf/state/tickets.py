"""Data on the host that lives as long as a JAX array does.

A ticket is a small random array, which JAX carries among the residuals of a forward pass. Its
data is held while the program that drew it runs, and then by each array that contains it. So it
goes when the last backward pass that could ask for it has gone.
"""

import collections
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

TICKET = jax.ShapeDtypeStruct((7,), np.uint16)
# TensorFlow doesn't say when a converted program ends, so there the oldest data makes room.
_MAX_UNOWNED_BYTES = 64 << 20


class Locker:
    def __init__(self) -> None:
        self.ticket = np.frombuffer(os.urandom(2 * TICKET.size), TICKET.dtype)
        self.contents: dict[bytes, Any] = {}


_lockers: weakref.WeakValueDictionary[bytes, Locker] = weakref.WeakValueDictionary()
_running: dict[object, list[Locker]] = {}
_unowned: collections.OrderedDict[Locker, int] = collections.OrderedDict()
_unowned_lock = threading.Lock()
# The arrays that are one ticket each, by id, and so need no search for another.
_single: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


def draw() -> np.ndarray:
    locker = Locker()
    _lockers[locker.ticket.tobytes()] = locker
    programs = list(_running.values())
    for drawn in programs:
        drawn.append(locker)
    if not programs:
        with _unowned_lock:
            excess = sum(_unowned.values()) - _MAX_UNOWNED_BYTES
            while excess > 0:
                excess -= _unowned.popitem(last=False)[1]
            _unowned[locker] = 0
    return locker.ticket.copy()


def put(ticket: np.ndarray, key: bytes, value: Any, size: int) -> None:
    locker = _find(ticket)
    locker.contents[key] = value
    with _unowned_lock:
        if locker in _unowned:
            _unowned[locker] += size


def get(ticket: np.ndarray, key: bytes) -> Any:
    return _find(ticket).contents[key]


def _find(ticket: np.ndarray) -> Locker:
    locker = _lockers.get(ticket.tobytes())
    if locker is None:
        raise RuntimeError(
            "call_tf: what Python code or an iterator gave in the forward pass is no longer held. "
            "Keep the residuals of jax.vjp as JAX arrays, and take large gradients outside convert."
        )
    return locker


def run_program(program: Callable[[], Sequence[jax.Array]]) -> Sequence[jax.Array]:
    """Runs a program that draws or reads tickets to its end, and leaves them to its results."""
    key = object()
    drawn = _running[key] = []
    try:
        results = jax.block_until_ready(program())
        if not results:
            jax.effects_barrier()
        _hand_over(drawn, results)
    finally:
        del _running[key]
    return results


def _hand_over(lockers: Sequence[Locker], arrays: Iterable[Any]) -> None:
    for array in filter(_may_hold_tickets, arrays):
        held = lockers
        if array.is_fully_addressable and array.is_ready():  # a finalizer must not wait
            present = _tickets_in(np.asarray(array))
            held = [locker for locker in lockers if locker.ticket.tobytes() in present]
            if held and array.shape == TICKET.shape:
                _single[id(array)] = array
        if held:
            vars(array).setdefault("_call_tf_claims", []).append(_Claim(held))


class _Claim:
    """Holds lockers for one array, and then leaves them to any copies that JAX made of it."""

    def __init__(self, lockers: Sequence[Locker]) -> None:
        self._lockers = lockers

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            _hand_over(self._lockers, (a for a in jax.live_arrays() if id(a) not in _single))


def _may_hold_tickets(array: jax.Array) -> bool:
    """Loops and vmap stack tickets, and shard_map joins them end to end."""
    if array.dtype != TICKET.dtype or array.is_deleted():
        return False
    return TICKET.size in array.shape or (array.ndim == 1 and array.size % TICKET.size == 0)


def _tickets_in(array: np.ndarray) -> set[bytes]:
    axes = [axis for axis, size in enumerate(array.shape) if size == TICKET.size] or [0]
    tables = (np.moveaxis(array, axis, -1).reshape(-1, TICKET.size) for axis in axes)
    return {row.tobytes() for table in tables for row in table}
