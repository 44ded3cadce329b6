"""A compiled module in IREE's runtime."""

import threading
from collections.abc import Sequence

from jax2tf._base.errors import import_extra
from jax2tf._base.types import NamedArrays

from .engine import Engine, as_engine_errors


class IreeEngine(Engine):
    """The module's one function has no names, so `inputs` and `outputs` give them, in order."""

    def __init__(self, inputs: Sequence[str], outputs: Sequence[str], content: bytes) -> None:
        runtime = import_extra("iree.runtime", "iree")
        self._inputs, self._outputs, self._lock = inputs, outputs, threading.Lock()
        with as_engine_errors():
            self._main = runtime.load_vm_flatbuffer(content, driver="local-task").main

    def __call__(
        self, signature: str, inputs: NamedArrays, timeout: float | None = None
    ) -> NamedArrays:
        with self._lock, as_engine_errors():
            results = self._main(*(inputs[name] for name in self._inputs))
            results = results if isinstance(results, tuple) else (results,)
            return {
                name: x.to_host().copy() for name, x in zip(self._outputs, results, strict=True)
            }
