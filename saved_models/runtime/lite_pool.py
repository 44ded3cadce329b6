"""The TFLite form of a SavedModel, in a fixed number of LiteRT interpreters."""

import functools
import math
import os
import queue
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from jax2tf._base.errors import import_extra
from jax2tf._base.types import NamedArrays

from ..store.engines import IN_RANGE, Choice
from .engine import EngineError, as_engine_errors

# More threads than this gain little on one request. It bounds the interpreters of a pool too.
_MAX_THREADS = 8
_MAX_INTERPRETERS = 8
# Packed weights are padded, and XNNPACK ends the process if it cannot write them.
_ROOM_FOR_PACKING = 4
_SPARE_BYTES = 2**26


def load_pools(
    content: bytes,
    choices: Sequence[Choice],
    outputs: Mapping[str, Sequence[str]],
    threads: int = 0,
) -> list[Pool]:
    """The pool for each choice. Those with as many threads share one, and all share their weights.

    Args:
      content: the TFLite file.
      choices: the shapes to serve.
      outputs: the output names of each signature.
      threads: for one request, where a choice has more than one; 0 is automatic.

    Raises:
      EngineError: LiteRT cannot load or run the file.
      ImportError: the `tflite` extra is not installed.
    """
    cores = os.process_cpu_count() or 1
    wanted = [(threads or min(cores, _MAX_THREADS)) if c.engine == "LiteRT" else 1 for c in choices]
    pools = {count: Pool() for count in wanted}
    # The first interpreter packs the weights into a file, which stays mapped once it is deleted.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, as_engine_errors():
        if shutil.disk_usage(folder).free < _ROOM_FOR_PACKING * len(content) + _SPARE_BYTES:
            raise EngineError(f"'{Path(folder).parent}' has no room for its packed weights.")
        cache = str(Path(folder, "weights"))
        for count, pool in pools.items():
            own = [choice for choice, n in zip(choices, wanted) if n == count]
            for _ in range(max(1, min(cores // count, _MAX_INTERPRETERS))):
                model = _compile(content, count, cache)
                pool.add({c.key: _Call(model, c, outputs[c.signature]) for c in own})
    return [pools[count] for count in wanted]


class Pool:
    """Interpreters that each answer one request at a time, and never change their shapes."""

    def __init__(self) -> None:
        # The one that ran last has warm caches, and threads that are still awake.
        self._idle: queue.LifoQueue[Mapping[Any, _Call]] = queue.LifoQueue()

    def add(self, calls: Mapping[Any, _Call]) -> None:
        self._idle.put(calls)

    @property
    def is_busy(self) -> bool:
        return self._idle.empty()

    def run(self, key: Any, inputs: NamedArrays, timeout: float | None) -> NamedArrays | None:
        """The answer, or None if a value left the range in which LiteRT agrees with JAX."""
        try:
            calls = self._idle.get(timeout=timeout)
        except queue.Empty:
            raise EngineError(
                "the request timed out in the queue.", tf.errors.DEADLINE_EXCEEDED
            ) from None
        try:
            with as_engine_errors():
                return calls[key](inputs)
        finally:
            self._idle.put(calls)


class _Call:
    """One shape in one interpreter, with its buffers. It runs once at the start, to warm up."""

    def __init__(self, model: Any, choice: Choice, outputs: Sequence[str]) -> None:
        name = choice.lite_signature
        self._model, self._index = model, model.get_signature_index(name)
        if self._index < 0:
            raise ValueError(f"the file lacks a shape of signature '{choice.signature}'")
        order = model.get_signature_by_index(self._index)
        self._in = model.create_input_buffers(self._index)
        self._out = model.create_output_buffers(self._index)
        buffers = dict(zip([*order["inputs"], *order["outputs"]], [*self._in, *self._out]))
        self._inputs = {key: buffers[f"input_{i}"] for i, key in enumerate(sorted(choice.shapes))}
        self._in_range = buffers[IN_RANGE]
        details = model.get_input_tensor_details(name)
        for key, buffer in zip(order["inputs"], self._in):
            buffer.write(np.ones(details[key]["shape"], details[key]["dtype"]))
        model.run_by_index(self._index, self._in, self._out)
        details = model.get_output_tensor_details(name)
        self._outputs = [
            (key, buffers[stored], details[stored]["shape"], np.dtype(details[stored]["dtype"]))
            for i, key in enumerate(sorted(outputs))
            for stored in [f"output_{i}"]
        ]

    def __call__(self, inputs: NamedArrays) -> NamedArrays | None:
        for name, buffer in self._inputs.items():
            buffer.write(inputs[name])
        self._model.run_by_index(self._index, self._in, self._out)
        if not self._in_range.read(1, np.bool_)[0]:
            return None
        return {
            name: buffer.read(math.prod(shape), dtype).reshape(shape)
            for name, buffer, shape, dtype in self._outputs
        }


def _compile(content: bytes, threads: int, cache: str) -> Any:
    litert = import_extra("ai_edge_litert.compiled_model", "tflite")
    cpu = litert.CpuOptions(num_threads=threads, xnnpack_weight_cache_path=cache)
    options = litert.Options(cpu_options=cpu)
    return litert.CompiledModel.from_buffer(content, environment=_environment(), options=options)


@functools.cache
def _environment() -> Any:
    litert = import_extra("ai_edge_litert.environment", "tflite")
    quiet = litert.EnvironmentOptions(min_logger_severity=litert.LogSeverity.ERROR)
    return litert.Environment.create(options=quiet)
