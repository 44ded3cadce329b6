"""One version of a model, loaded into a TensorFlow session."""

import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from grpc import StatusCode

from jax2tf._base.errors import ModelError
from jax2tf._base.graphs.walk import all_nodes
from jax2tf._compat.tensorflow.sessions import Runner, load_session

from ..store import row_facts
from ..store.folder import DEFAULT_SIGNATURE, DRY_RUN_PREFIX, XLA_OP, explain_load_errors
from .batching import BatchedRunner, Batching
from .status import InvalidRequestError, RequestError

_log = logging.getLogger(__name__)

# Below this, handing a call to another thread costs about as much as running it.
_QUICK_SECONDS = 200e-6
_SLOW_SECONDS = 10 * _QUICK_SECONDS
# With one of these, a quick call says nothing about the next.
_UNPREDICTABLE_OPS = {"While", "StatelessWhile", "NextIteration", XLA_OP}


class Endpoint:
    """One signature of a loaded model."""

    def __init__(
        self, name: str, definition: Any, session: tf.compat.v1.Session, predictable: bool
    ) -> None:
        self.name = name
        inputs, outputs = sorted(definition.inputs.items()), sorted(definition.outputs.items())
        self.dtypes = {key: tf.as_dtype(info.dtype) for key, info in inputs}
        self.numpy_dtypes = {key: np.dtype(d.as_numpy_dtype) for key, d in self.dtypes.items()}
        self.shapes = {key: _shape(info) for key, info in inputs}
        self.output_shapes = {key: _shape(info) for key, info in outputs}
        self._defaults = {key: tf.make_ndarray(value) for key, value in definition.defaults.items()}
        self._alone = Runner(
            session,
            [session.graph.get_tensor_by_name(info.name) for _, info in inputs],
            [session.graph.get_tensor_by_name(info.name) for _, info in outputs],
        )
        self._batched: BatchedRunner | None = None
        self._predictable = predictable and tf.string not in self.dtypes.values()
        self._quick_size = -1
        self.max_rows: int | None = None

    @property
    def has_rows(self) -> bool:
        """Whether every input and output has a first dimension of any size."""
        shapes = [*self.shapes.values(), *self.output_shapes.values()]
        return (
            bool(self.shapes)
            and None not in self.shapes.values()
            and all(shape is None or shape[:1] == (None,) for shape in shapes)
        )

    def batch(self, graph_def: tf.compat.v1.GraphDef, batching: Batching) -> None:
        """From now on, runs concurrent calls together."""
        self._batched = BatchedRunner(self._alone, graph_def, batching)
        self.max_rows = batching.max_batch_size

    def is_quick(self, inputs: Mapping[str, np.ndarray]) -> bool:
        """Whether inputs of this size have lately taken next to no time."""
        return _size(inputs) <= self._quick_size

    def __call__(
        self, inputs: Mapping[str, np.ndarray], timeout: float | None = None
    ) -> dict[str, np.ndarray]:
        """Runs on arrays of the right dtypes, and gives up after `timeout` seconds."""
        inputs = {**self._defaults, **inputs}
        if missing := self.shapes.keys() - inputs.keys():
            raise InvalidRequestError(f"the request lacks the inputs {sorted(missing)}.")
        # A session checks nothing, and its graph was optimised for these shapes.
        for name, expected in self.shapes.items():
            if expected is not None and not _fits(inputs[name].shape, expected):
                raise InvalidRequestError(
                    f"input {name!r} has shape {inputs[name].shape}, "
                    f"but the model expects {expected}."
                )
        try:
            outputs = self._run(inputs, timeout)
        except tf.errors.OpError as error:
            raise RequestError.from_tf(error) from None
        return dict(zip(self.output_shapes, outputs))

    def _run(self, inputs: Mapping[str, np.ndarray], timeout: float | None) -> list[np.ndarray]:
        arrays = [inputs[name] for name in self.shapes]
        if self._batched:
            return self._batched(arrays, timeout)
        size, start = _size(inputs), time.perf_counter()
        quick = size <= self._quick_size
        outputs = self._alone.in_this_thread(arrays) if quick else self._alone(arrays, timeout)
        seconds = time.perf_counter() - start
        if quick and seconds > _SLOW_SECONDS:
            self._quick_size = -1
        elif self._predictable and seconds < _QUICK_SECONDS:
            self._quick_size = max(self._quick_size, size)
        return outputs


class Servable:
    """A loaded SavedModel. Its memory is freed when the last request lets go of it."""

    def __init__(
        self,
        path: Path,
        batching: Batching | None = None,
        session_config: tf.compat.v1.ConfigProto | None = None,
        *,
        trust_unmarked: bool = False,
    ) -> None:
        self.path = path
        with explain_load_errors(path):
            session, meta_graph = load_session(path, session_config)
            self.signature_defs = {
                name: type(definition).FromString(definition.SerializeToString())
                for name, definition in meta_graph.signature_def.items()
            }  # Copied, or they would keep the whole graph's message alive.
            predictable = _UNPREDICTABLE_OPS.isdisjoint(
                node.op for node in all_nodes(meta_graph.graph_def)
            )
            self.endpoints = {
                name: Endpoint(name, definition, session, predictable)
                for name, definition in self.signature_defs.items()
                if _is_dense(definition)
            }
            reasons = row_facts.read(meta_graph, trust_unmarked=trust_unmarked)
            for name, endpoint in self.endpoints.items():
                if batching and endpoint.has_rows and not reasons.get(name):
                    endpoint.batch(meta_graph.graph_def, batching)
                elif batching and endpoint.has_rows and not name.startswith(DRY_RUN_PREFIX):
                    _log.info("Not batching '%s' of '%s': %s", name, path, reasons[name])
        if not self.endpoints:
            raise ModelError(f"'{path}' has no signature to serve. Save it with at least one.")

    def endpoint(self, name: str, if_missing: StatusCode) -> Endpoint:
        """The signature that a request names. REST and gRPC differ in their code for none."""
        name = name or DEFAULT_SIGNATURE
        if name not in self.endpoints:
            raise RequestError(
                if_missing,
                f'Serving signature "{name}" not found. The model has {sorted(self.endpoints)}.',
            )
        return self.endpoints[name]


def _is_dense(definition: Any) -> bool:
    """False for sparse and ragged tensors, and for the signature that initialises the model."""
    infos = [*definition.inputs.values(), *definition.outputs.values()]
    return bool(definition.outputs) and all(info.name and info.dtype for info in infos)


def _size(inputs: Mapping[str, np.ndarray]) -> int:
    """Counts an empty array's other sizes too, since outputs may take them over."""
    return sum(array.size or math.prod(filter(None, array.shape)) for array in inputs.values())


def _shape(info: Any) -> tuple[int | None, ...] | None:
    if not info.HasField("tensor_shape") or info.tensor_shape.unknown_rank:
        return None
    return tuple(tf.TensorShape(info.tensor_shape))


def _fits(shape: tuple[int, ...], expected: tuple[int | None, ...]) -> bool:
    return len(shape) == len(expected) and all(e in (None, s) for s, e in zip(shape, expected))
