"""When an export collects garbage: between steps that copy the weights, and not in passing."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator, Sequence

from .traced_signature import TracedSignature

# For less, the collection takes longer than the memory is worth.
_LARGE_BYTES = 2**24
_NEVER = 2**30


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """A growing graph would make Python walk all of its objects, again and again, in vain."""
    young, middle, old = gc.get_threshold()
    with contextlib.ExitStack() as stack:
        if old != _NEVER:  # else an export in another thread is in here
            gc.set_threshold(young, middle, _NEVER)
            stack.callback(gc.set_threshold, young, middle, old)
        yield


def release(functions: Sequence[TracedSignature]) -> None:
    if sum(p.value.nbytes for f in functions for p in f.traced.parameters) < _LARGE_BYTES:
        return
    gc.collect()  # TensorFlow's objects hold their variables in cycles
    # glibc keeps freed memory for the thread that allocated it, and each step has its own threads.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
