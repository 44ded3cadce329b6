"""Runs a SavedModel as a stock TF Serving does: in TensorFlow's C++ loader, with XLA disabled.

The model runs in a child process that drives libtensorflow_cc through ctypes, and imports neither
JAX nor TensorFlow's Python package.
"""

import ctypes
import math
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes  # noqa: F401 (arrays of its types are unpickled)
import numpy as np

_STRING, _STRING_BYTES = 7, 24
_POINTER = ctypes.c_void_p
_FIND = "import importlib.util; print(importlib.util.find_spec('tensorflow').origin)"
_SOFTWARE_TRACE = b"\x08\x01"  # RunOptions with that trace_level


class LoaderError(Exception):
    """The status that TensorFlow gave for a load or a run."""


def run(path, inputs, signature="serving_default", *, xla=False):
    """The outputs, by name, for a dict of inputs."""
    (answer,) = run_all([(path, signature, inputs)], xla=xla)
    if isinstance(answer, LoaderError):
        raise answer
    return answer


def run_all(requests, *, xla=False, op_libraries=()):
    """For each (path, signature, inputs), in order: its outputs, or the LoaderError."""
    return [answer for answer, _ in run_traced(requests, xla=xla, op_libraries=op_libraries)]


def run_traced(requests, *, xla=False, python=None, op_libraries=()):
    """As `run_all`, each with the types of the ops that ran. `python` has another TensorFlow."""
    calls = [_call(*request) for request in requests]
    origin = subprocess.check_output([python or sys.executable, "-P", "-c", _FIND], text=True)
    library = Path(origin.strip()).with_name("libtensorflow_cc.so.2")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "calls")
        file.write_bytes(pickle.dumps((str(library), xla, op_libraries, calls)))
        subprocess.run([sys.executable, "-P", __file__, file], check=True, timeout=600)
        answers = pickle.loads(file.read_bytes())
    return [
        (LoaderError(answer) if isinstance(answer, str) else answer, ops_in(trace))
        for answer, trace in answers
    ]


def ops_in(trace):
    """The types of the ops that ran, from a serialized RunMetadata."""
    import tensorflow as tf

    devices = tf.compat.v1.RunMetadata.FromString(trace).step_stats.dev_stats
    labels = [node.timeline_label for device in devices for node in device.node_stats]
    return {op for label in labels for op in re.findall(r" = (\w+)\(", label)}


def _call(path, signature, inputs):
    import tensorflow as tf
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    model = SavedModel.FromString(Path(path, "saved_model.pb").read_bytes())
    definition = model.meta_graphs[0].signature_def[signature]
    feeds = [
        (info.name, info.dtype, np.asarray(inputs[name], tf.as_dtype(info.dtype).as_numpy_dtype))
        for name, info in definition.inputs.items()
    ]
    fetches = {
        name: (info.name, np.dtype(tf.as_dtype(info.dtype).as_numpy_dtype))
        for name, info in definition.outputs.items()
    }
    return str(path), feeds, fetches


class _Output(ctypes.Structure):
    _fields_ = (("operation", _POINTER), ("index", ctypes.c_int))


class _Runtime:
    def __init__(self, library, xla, op_libraries):
        self._library = ctypes.CDLL(library)
        if not xla:
            self._library._ZN10tensorflow21DisableXlaCompilationEv()
        self._status = self._c("TF_NewStatus")
        self._sessions = {}
        for file in op_libraries:
            self._c("TF_LoadLibrary", bytes(file), self._status)
            self._check()

    def _c(self, name, *args, returns=_POINTER):
        """Calls a function of the C API. An integer is passed as 64 bits, as pointers need."""
        function = getattr(self._library, name)
        function.restype = returns
        return function(*(_POINTER(arg) if isinstance(arg, int) else arg for arg in args))

    def _check(self):
        if self._c("TF_GetCode", self._status, returns=ctypes.c_int):
            raise LoaderError(self._c("TF_Message", self._status, returns=ctypes.c_char_p).decode())

    def _load(self, path):
        if path not in self._sessions:
            graph, options = self._c("TF_NewGraph"), self._c("TF_NewSessionOptions")
            tags = (ctypes.c_char_p * 1)(b"serve")
            arguments = (options, None, path.encode(), tags, 1, graph, None, self._status)
            session = self._c("TF_LoadSessionFromSavedModel", *arguments)
            self._check()
            self._sessions[path] = session, graph
        return self._sessions[path]

    def run(self, path, feeds, fetches):
        session, graph = self._load(path)

        def outputs(names):
            places = [name.split(":") for name in names]
            find = lambda op: self._c("TF_GraphOperationByName", graph, op.encode())
            return (_Output * len(places))(*(_Output(find(op), int(i)) for op, i in places))

        values = (_POINTER * len(feeds))(*(self._tensor(*feed[1:]) for feed in feeds))
        results = (_POINTER * len(fetches))()
        options = self._c("TF_NewBufferFromString", _SOFTWARE_TRACE, len(_SOFTWARE_TRACE))
        trace = self._c("TF_NewBuffer")
        self._c(
            "TF_SessionRun",
            *(session, options, outputs(feed[0] for feed in feeds), values, len(feeds)),
            *(outputs(name for name, _ in fetches.values()), results, len(fetches)),
            *(None, 0, trace, self._status),
        )
        self._check()
        answer = {
            key: self._array(result, dtype)
            for (key, (_, dtype)), result in zip(fetches.items(), results)
        }
        return answer, ctypes.string_at(*(ctypes.c_size_t * 2).from_address(trace))

    def _tensor(self, dtype, array):
        size = array.size * _STRING_BYTES if dtype == _STRING else array.nbytes
        shape = (ctypes.c_int64 * array.ndim)(*array.shape)
        tensor = self._c("TF_AllocateTensor", dtype, shape, array.ndim, size)
        data = self._c("TF_TensorData", tensor)
        if dtype != _STRING:
            ctypes.memmove(data, array.tobytes(), size)
            return tensor
        for index, text in enumerate(array.flat):
            text = text.encode() if isinstance(text, str) else text
            self._c("TF_StringInit", data + index * _STRING_BYTES)
            self._c("TF_StringCopy", data + index * _STRING_BYTES, text, len(text))
        return tensor

    def _array(self, tensor, dtype):
        rank = self._c("TF_NumDims", tensor, returns=ctypes.c_int)
        shape = [self._c("TF_Dim", tensor, axis, returns=ctypes.c_int64) for axis in range(rank)]
        data, size = self._c("TF_TensorData", tensor), math.prod(shape)
        if dtype.kind != "O":
            return np.frombuffer(ctypes.string_at(data, size * dtype.itemsize), dtype).reshape(
                shape
            )
        texts = [
            ctypes.string_at(
                self._c("TF_StringGetDataPointer", place),
                self._c("TF_StringGetSize", place, returns=ctypes.c_size_t),
            )
            for place in (data + index * _STRING_BYTES for index in range(size))
        ]
        return np.array(texts, object).reshape(shape)


def _main(file):
    library, xla, op_libraries, calls = pickle.loads(file.read_bytes())
    runtime, answers = _Runtime(library, xla, op_libraries), []
    for call in calls:
        try:
            answers.append(runtime.run(*call))
        except LoaderError as error:
            answers.append((str(error), b""))
    assert not {"jax", "tensorflow"} & sys.modules.keys()
    file.write_bytes(pickle.dumps(answers))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
