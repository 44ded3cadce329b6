"""Running TFLite files as their users do."""

import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter


def batch(*shape, dtype=tf.float32):
    return tf.TensorSpec([None, *shape], dtype)


def runner(path):
    return Interpreter(str(path)).get_signature_runner()


def signatures(path):
    """The file's signatures in one new interpreter, by name."""
    interpreter = Interpreter(str(path))
    names = interpreter.get_signature_list()
    return {name: interpreter.get_signature_runner(name) for name in names}
