"""Runs concurrent requests as one batch, with TensorFlow's BatchFunction op."""

import collections
import contextlib
import dataclasses
import functools
import os
import threading
import time
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from jax2tf._compat.tensorflow.sessions import Runner, extract_sub_graph

from ..store.records import DEFAULT_MAX_BATCH_SIZE
from .engine import EngineError

# Only rows of one shape share a queue, since padding others would change their answers.
_QUEUES = 32
# The request is out of time, or its queue is full. Any other error may be a neighbour's.
_OWN_FAILURES = (tf.errors.DeadlineExceededError, tf.errors.UnavailableError)
# To TensorFlow, a timeout of 0 is none.
_LEAST_TIMEOUT = 0.001


@dataclasses.dataclass(frozen=True)
class Batching:
    """The arguments of BatchFunction, with TF Serving's defaults."""

    num_batch_threads: int = os.cpu_count() or 1
    max_batch_size: int = DEFAULT_MAX_BATCH_SIZE
    batch_timeout_micros: int = 0
    max_enqueued_batches: int = 10
    allowed_batch_sizes: tuple[int, ...] = ()
    enable_large_batch_splitting: bool = False


class BatchedRunner:
    """A `Runner` whose concurrent calls share a run, and get the answers they would get alone."""

    def __init__(self, alone: Runner, graph_def: tf.compat.v1.GraphDef, batching: Batching) -> None:
        self._alone = alone
        self._batched = _add_batch_ops(alone, graph_def, batching)
        self.max_rows = batching.max_batch_size
        self._lock = threading.Lock()
        self._free_queues = list(range(_QUEUES))
        self._queue_of: dict[Hashable, int] = {}
        self._waiting: collections.Counter[Hashable] = collections.Counter()

    def __call__(self, arrays: Sequence[np.ndarray], timeout: float | None) -> list[np.ndarray]:
        rows, start = len(arrays[0]), time.monotonic()
        if rows > self.max_rows:
            raise EngineError(
                f"the request has {rows} rows, but max_batch_size is {self.max_rows}."
            )
        if rows and all(len(array) == rows for array in arrays):
            with self._queue_for(tuple(array.shape[1:] for array in arrays)) as queue:
                try:
                    if queue is not None:
                        return self._batched([np.array(queue, np.int32), *arrays], timeout)
                except tf.errors.OpError as error:
                    if isinstance(error, _OWN_FAILURES):
                        raise
        if timeout is not None:
            timeout = max(timeout - (time.monotonic() - start), _LEAST_TIMEOUT)
        return self._alone(arrays, timeout)

    @contextlib.contextmanager
    def _queue_for(self, shapes: Hashable) -> Iterator[int | None]:
        """A queue that holds only these shapes until the block ends, or None if all are taken."""
        with self._lock:
            if shapes not in self._queue_of and self._free_queues:
                self._queue_of[shapes] = self._free_queues.pop()
            queue = self._queue_of.get(shapes)
            self._waiting[shapes] += 1
        try:
            yield queue
        finally:
            with self._lock:
                self._waiting[shapes] -= 1
                if not self._waiting[shapes]:
                    del self._waiting[shapes]
                    if shapes in self._queue_of:
                        self._free_queues.append(self._queue_of.pop(shapes))


def _add_batch_ops(alone: Runner, graph_def: tf.compat.v1.GraphDef, batching: Batching) -> Runner:
    """A runner that takes a queue's number, then the inputs. The queues share their threads."""
    # The copy shares the session's weights and tables, which nodes find by name.
    needed = extract_sub_graph(
        graph_def, [tensor.op.name for tensor in (*alone.inputs, *alone.outputs)]
    )

    @tf.function(autograph=False)
    def run_batch(*inputs: tf.Tensor) -> list[tf.Tensor]:
        return tf.import_graph_def(
            needed,
            input_map={old.name: new for old, new in zip(alone.inputs, inputs)},
            return_elements=[tensor.name for tensor in alone.outputs],
            name="",
        )

    with alone.session.graph.as_default():
        queue = tf.compat.v1.placeholder(tf.int32, ())
        inputs = [tf.compat.v1.placeholder(tensor.dtype, tensor.shape) for tensor in alone.inputs]
        function = run_batch.get_concrete_function(*map(tf.TensorSpec.from_tensor, inputs))
        function.add_to_graph()
        enqueue = functools.partial(
            tf.raw_ops.BatchFunction,
            in_tensors=inputs,
            captured_tensors=[],
            f=function.name.decode(),  # By name, or each branch would take a copy.
            Tout=[tensor.dtype for tensor in alone.outputs],
            shared_name=queue.op.name,
            **dataclasses.asdict(batching),
        )
        branches = [functools.partial(enqueue, batching_queue=str(n)) for n in range(_QUEUES)]
        outputs = tf.nest.flatten(tf.switch_case(queue, branches))
        return Runner(alone.session, [queue, *inputs], outputs)
