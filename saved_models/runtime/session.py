"""A SavedModel in a TensorFlow session, loaded and run as TF Serving does it."""

import copy
import logging
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo

from jax2tf._base.errors import ModelError
from jax2tf._base.graphs.effects import PYTHON_CALLS
from jax2tf._base.graphs.walk import all_nodes, reachable_nodes
from jax2tf._base.types import NamedArrays
from jax2tf._compat.tensorflow.sessions import Runner, load_session

from ..store import row_facts
from ..store.folder import DRY_RUN_PREFIX, XLA_OP, brief, explain_load_errors
from ..store.tensors import described
from .batching import BatchedRunner, Batching
from .engine import Engine, EngineError

_log = logging.getLogger(__name__)

# Below this, handing a call to another thread costs about as much as running it.
QUICK_SECONDS = 200e-6
_SLOW_SECONDS = 10 * QUICK_SECONDS
# With one of these, a quick call says nothing about the next.
_UNPREDICTABLE_OPS = {"While", "StatelessWhile", "NextIteration", XLA_OP}
# A number in a request, such as one of a `dense_shape`, can say how much these have to do.
_UNPREDICTABLE_FAMILIES = ("Sparse", "Ragged")
_LOADER_SIGNATURES = ("__saved_model_init_op", "__saved_model_train_op")


class SessionEngine(Engine):
    """Its memory is freed by `close`, or when the last request lets go of it.

    With `batching`, concurrent calls share a run unless the model says that their rows may
    influence each other. `trust_unmarked` makes the model `trusted`, as in `row_facts.read`.

    Attributes:
      callable_names: the signatures that are meant for clients.
      signatures: those of them that can run, each with its dense outputs.
    """

    def __init__(
        self,
        path: Path,
        config: tf.compat.v1.ConfigProto | None = None,
        batching: Batching | None = None,
        *,
        tags: Sequence[str] = (tf.saved_model.SERVING,),
        trust_unmarked: bool = False,
    ) -> None:
        with explain_load_errors(path, tags):
            self._session, meta_graph = load_session(path, config, tags)
            # Copied, or they would keep the whole graph's message alive.
            self.definitions = copy.deepcopy(dict(meta_graph.signature_def))
            graph_def = meta_graph.graph_def
            ops = {node.op for node in all_nodes(graph_def)}
            if ops.intersection(PYTHON_CALLS) and _calls_python(graph_def):
                raise ValueError(
                    "it calls tf.py_function or tf.numpy_function, whose Python code no "
                    "server has. Write that step with TensorFlow ops."
                )
            predictable = not any(
                op in _UNPREDICTABLE_OPS or op.startswith(_UNPREDICTABLE_FAMILIES) for op in ops
            )
            self.callable_names = sorted(self.definitions.keys() - _LOADER_SIGNATURES)
            self.signatures = {
                name: LoadedSignature(definition, self._session, predictable)
                for name, definition in self.definitions.items()
                if _can_run(definition)
            }
            reasons = row_facts.read(meta_graph, trusted=path if trust_unmarked else None)
            for name, signature in self.signatures.items():
                if batching and signature.has_rows and not reasons.get(name):
                    signature.batched = BatchedRunner(signature.alone, graph_def, batching)
                elif batching and signature.has_rows and not name.startswith(DRY_RUN_PREFIX):
                    _log.info("Not batching '%s' of '%s': %s", name, path, reasons[name])
        if not self.callable_names:
            raise ModelError(f"'{path}' has no signature to serve. Save it with at least one.")

    def __call__(
        self, signature: str, inputs: NamedArrays, timeout: float | None = None
    ) -> NamedArrays:
        loaded = self.signatures[signature]
        try:
            return dict(zip(loaded.outputs, loaded.run(inputs, timeout)))
        except tf.errors.OpError as error:
            raise EngineError(brief(error), error.error_code) from error

    def is_quick(self, signature: str, inputs: NamedArrays) -> bool:
        return _size(inputs) <= self.signatures[signature].quick_size

    def close(self) -> None:
        self._session.close()


class LoadedSignature:
    """One signature's tensors in a session.

    Attributes:
      quick_size: requests of up to this many elements have lately taken next to no time.
    """

    def __init__(
        self, definition: SignatureDef, session: tf.compat.v1.Session, predictable: bool
    ) -> None:
        self.inputs = described(definition.inputs)
        self.outputs = described(dense(definition.outputs))
        find = session.graph.get_tensor_by_name
        self.alone = Runner(
            session,
            [find(definition.inputs[name].name) for name in self.inputs],
            [find(definition.outputs[name].name) for name in self.outputs],
        )
        self.batched: BatchedRunner | None = None
        self.quick_size = -1
        self._predictable = predictable and all(x.dtype != "string" for x in self.inputs.values())

    @property
    def has_rows(self) -> bool:
        """Whether every input and output has a first dimension of any size."""
        return (
            bool(self.inputs)
            and all(x.has_rows for x in self.inputs.values())
            and all(x.has_rows or x.shape is None for x in self.outputs.values())
        )

    def run(self, inputs: NamedArrays, timeout: float | None) -> list[np.ndarray]:
        arrays = [inputs[name] for name in self.inputs]
        if self.batched:
            return self.batched(arrays, timeout)
        size, start = _size(inputs), time.perf_counter()
        quick = size <= self.quick_size
        outputs = self.alone.in_this_thread(arrays) if quick else self.alone(arrays, timeout)
        seconds = time.perf_counter() - start
        if quick and seconds > _SLOW_SECONDS:
            self.quick_size = -1
        elif self._predictable and seconds < QUICK_SECONDS:
            self.quick_size = max(self.quick_size, size)
        return outputs


def dense(infos: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Leaves out sparse and ragged tensors, and the op that initialises the model."""
    return {name: info for name, info in infos.items() if info.name and info.dtype}


def _calls_python(graph_def: tf.compat.v1.GraphDef) -> bool:
    return any(node.op in PYTHON_CALLS for node in reachable_nodes(graph_def))


def _can_run(definition: SignatureDef) -> bool:
    takes_dense = len(dense(definition.inputs)) == len(definition.inputs)
    return takes_dense and bool(dense(definition.outputs))


def _size(inputs: NamedArrays) -> int:
    """Counts an empty array's other sizes too, since outputs may take them over."""
    return sum(array.size or math.prod(filter(None, array.shape)) for array in inputs.values())
