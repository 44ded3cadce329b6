"""`jax.Ref`, JAX's own mutable array."""

import contextlib
from collections.abc import Iterator, Sequence

import jax

from jax2tf._base.types import PyTree

from ..library import Call, Found, Store
from ..parameters import Parameter, name_of_path

STATEFUL = (jax.Ref,)


def stores(found: Sequence[Found]) -> list[Store]:
    return [_Ref(entry) for entry in found]


def convention(fn: object, params: PyTree) -> None:
    return None


class _Ref(Store):
    def __init__(self, found: Found) -> None:
        self._ref = ref = found.item
        self.parameters = [Parameter(name_of_path(found.path), ref[...], id(ref), False, "found")]

    @contextlib.contextmanager
    def lend(self, call: Call) -> Iterator[None]:
        (parameter,) = self.parameters
        ref = call.stand_ins[id(self._ref)] = jax.new_ref(call.values[parameter])
        yield
        call.values[parameter] = ref[...]
