"""An ONNX file in ONNX Runtime, on the CPU."""

import contextlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from jax2tf._base.errors import import_extra
from jax2tf._base.types import NamedArrays

from ..store.folder import brief
from .engine import Engine, EngineError

_FATAL = 4  # the log level; any lesser failure comes back as an exception


class OnnxEngine(Engine):
    """A file holds one function, so every signature's name leads to it."""

    def __init__(self, content: bytes) -> None:
        runtime = import_extra("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.log_severity_level = _FATAL
        # Its threads would otherwise keep a core busy between requests.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with _failures():
            self._session = runtime.InferenceSession(
                content, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        self._outputs = [output.name for output in self._session.get_outputs()]

    def __call__(
        self, signature: str, inputs: NamedArrays, timeout: float | None = None
    ) -> NamedArrays:
        with _failures():
            results = self._session.run(None, {name: np.asarray(x) for name, x in inputs.items()})
        return dict(zip(self._outputs, results, strict=True))


@contextlib.contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no narrower base
        raise EngineError(brief(error), tf.errors.UNKNOWN) from error
