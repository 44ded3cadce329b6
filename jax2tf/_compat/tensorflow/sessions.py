"""Runs a SavedModel in a TensorFlow session as TF Serving does, without Python's overhead."""

import inspect
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.saved_model.loader_impl import SavedModelLoader

_IN_CALLING_THREAD = tf.compat.v1.RunOptions(inter_op_thread_pool=-1).SerializeToString()
# The public function is this and a deprecation warning.
extract_sub_graph = inspect.unwrap(tf.compat.v1.graph_util.extract_sub_graph)


def load_session(
    path: Path, config: tf.compat.v1.ConfigProto, tags: Sequence[str]
) -> tuple[tf.compat.v1.Session, Any]:
    """A session with the model's weights restored, and the model's MetaGraphDef."""
    session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
    # The public loader is this and a deprecation warning.
    return session, SavedModelLoader(str(path)).load(session, tags)


class Runner:
    """`Session.run` for fixed inputs and outputs, whose argument handling costs 250 us a call."""

    def __init__(
        self,
        session: tf.compat.v1.Session,
        inputs: Sequence[tf.Tensor],
        outputs: Sequence[tf.Tensor],
    ) -> None:
        self.session, self.inputs, self.outputs = session, inputs, outputs
        self._feeds = [tensor._as_tf_output() for tensor in inputs]
        self._fetches = [tensor._as_tf_output() for tensor in outputs]
        self._dtypes = [tensor.dtype.as_numpy_dtype for tensor in outputs]
        session._extend_graph()

    def __call__(self, arrays: Sequence[np.ndarray], timeout: float | None) -> list[np.ndarray]:
        """Runs on arrays of the inputs' dtypes, and gives up after `timeout` seconds."""
        options = tf.compat.v1.RunOptions(timeout_in_ms=math.ceil((timeout or 0) * 1000))
        return self._run(arrays, options.SerializeToString())

    def in_this_thread(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Saves the hand-over to TensorFlow's threads, but cannot be given up."""
        return self._run(arrays, _IN_CALLING_THREAD)

    def _run(self, arrays: Sequence[np.ndarray], options: bytes) -> list[np.ndarray]:
        buffer = pywrap_tf_session.TF_NewBufferFromString(options)
        try:
            results = self.session._call_tf_sessionrun(
                buffer, dict(zip(self._feeds, arrays)), self._fetches, [], None
            )
        finally:
            pywrap_tf_session.TF_DeleteBuffer(buffer)
        return [np.asarray(result, dtype) for result, dtype in zip(results, self._dtypes)]
