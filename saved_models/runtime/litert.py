"""A TFLite file in LiteRT's interpreter."""

import threading

from jax2tf._base.errors import import_extra
from jax2tf._base.types import NamedArrays

from .engine import Engine, as_engine_errors


class LiteRtEngine(Engine):
    """An interpreter holds the tensors of one request, so calls take turns."""

    def __init__(self, content: bytes) -> None:
        litert = import_extra("ai_edge_litert.interpreter", "tflite")
        self._lock = threading.Lock()
        with as_engine_errors():
            interpreter = litert.Interpreter(model_content=content)
            names = interpreter.get_signature_list()
            self._runners = {name: interpreter.get_signature_runner(name) for name in names}

    def __call__(
        self, signature: str, inputs: NamedArrays, timeout: float | None = None
    ) -> NamedArrays:
        with self._lock, as_engine_errors():
            return self._runners[signature](**inputs)
