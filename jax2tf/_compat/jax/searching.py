"""`jnp.searchsorted`, and what is built on it, for a table whose length is symbolic.

JAX counts the steps of its binary search in Python, and `jnp.interp` takes `len` of its table.
"""

import contextlib
import threading
import types
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.lax import lax
from jax._src.numpy import hijax, lax_numpy

type _State = tuple[jax.Array, jax.Array, jax.Array]

_stock_search, _stock_interp = hijax.searchsorted, lax_numpy._interp
_lock = threading.Lock()
_users = 0


@contextlib.contextmanager
def searching_open_tables() -> Iterator[None]:
    """Other threads see the replacements too, which change nothing for fixed sizes."""
    global _users
    with _lock:
        _users += 1
        vars(hijax)["searchsorted"], vars(lax_numpy)["_interp"] = _search, _interp
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                hijax.searchsorted, lax_numpy._interp = _stock_search, _stock_interp


def _search(table: jax.Array, query: jax.Array, /, **options: Any) -> jax.Array:
    method, side = options.get("method", "scan"), options.get("side", "left")
    # Sorting the two together needs the size of both.
    size = table.size + query.size if method == "sort" else table.size
    if table.ndim != 1 or not jax.export.is_symbolic_dim(size):
        return _stock_search(table, query, **options)
    # JAX gives 64 bits for a symbolic length if it may, but 32 for any that TensorFlow can hold.
    options["dtype"] = jnp.int32
    is_valid = side in ("left", "right") and method in ("scan", "scan_unrolled", "sort")
    if not is_valid:  # "compare_all" needs no help, and JAX words the errors
        return _stock_search(table, query, **options)
    table, query = jax.lax.stop_gradient((table, query))
    if method == "sort":  # it counts the smaller entries, even if they are out of order
        table = jnp.sort(table)
    if jax.export.is_symbolic_dim(table.size):
        return _bisect(table, query, side)
    options["method"] = "scan"
    return _stock_search(table, query, **options)


def _bisect(table: jax.Array, query: jax.Array, side: str) -> jax.Array:
    """It probes the entries that JAX does, so that the two agree on a table that is not sorted."""

    def halve(state: _State) -> _State:
        span, low, high = state
        middle = low + ((high - low) >> 1)
        entries = table.at[middle].get(mode="promise_in_bounds", wrap_negative_indices=False)
        is_before = _goes_before(query, entries, side)
        return span >> 1, jnp.where(is_before, low, middle), jnp.where(is_before, middle, high)

    length = jnp.asarray(table.size, jnp.int32)
    start = jnp.zeros_like(query, jnp.int32)
    return jax.lax.while_loop(lambda state: state[0] > 0, halve, (length, start, start + length))[2]


def _goes_before(query: jax.Array, entries: jax.Array, side: str) -> jax.Array:
    """In the order of `jnp.sort`, where NaN comes last."""
    if not jnp.issubdtype(query.dtype, jnp.floating):
        precedes = lax._sort_le_comparator if side == "left" else lax._sort_lt_comparator
        return precedes(query, entries)
    # JAX's comparators would turn both sides into integers in every step.
    if side == "left":
        return (query <= entries) | jnp.isnan(entries)
    return ~((query >= entries) | jnp.isnan(query))


def _length(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, jax.Array) and sized.ndim else len(sized)


# JAX's own code, which sees our `len`, and itself under its own name.
_interp = types.FunctionType(
    _stock_interp.__code__, vars(lax_numpy) | {"len": _length}, argdefs=_stock_interp.__defaults__
)
_interp.__globals__["_interp"] = _interp
