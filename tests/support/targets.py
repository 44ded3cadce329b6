"""Exporting a function as a file for another runtime, and calling that file as a user would."""

import jax
import numpy as np
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import jax2tf
from jax2tf.saved_models.runtime.iree import IreeEngine
from tests.support.agreement import assert_same


def _litert(report):
    run = Interpreter(str(report.path)).get_signature_runner()
    return lambda inputs: run(**inputs)


def _onnx_runtime(report):
    session = onnxruntime.InferenceSession(report.path)
    names = list(report.outputs)
    return lambda inputs: dict(zip(names, session.run(names, inputs)))


def _iree(report):
    engine = IreeEngine(list(report.inputs), list(report.outputs), report.path.read_bytes())
    return lambda inputs: engine("main", inputs)


LOADERS = {"tflite": _litert, "onnx": _onnx_runtime, "iree": _iree}


class Exported:
    """Takes the function's arguments, and returns its flattened results."""

    def __init__(self, target, folder, fn, inputs, **options):
        save = getattr(jax2tf, f"save_{target}")
        self.report = save(folder / f"model.{target}", fn, inputs, **options)
        self._run = LOADERS[target](self.report)

    def __call__(self, *args):
        inputs = zip(self.report.inputs, map(np.asarray, jax.tree.leaves(args)), strict=True)
        outputs = self._run(dict(inputs))
        return [outputs[name] for name in self.report.outputs]


def specs_of(*args):
    return jax.tree.map(lambda x: tf.TensorSpec(x.shape, x.dtype), args)


def assert_like_jax(exported, fn, *args):
    wanted = jax.tree.leaves(jax.jit(fn)(*args))
    for name, got, want in zip(exported.report.outputs, exported(*args), wanted, strict=True):
        assert_same(got, want, normwise=True, label=name)
