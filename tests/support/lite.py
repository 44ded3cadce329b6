"""Running TFLite files as their users do."""

import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter


def batch(*shape, dtype=tf.float32):
    return tf.TensorSpec([None, *shape], dtype)


def runner(path):
    return Interpreter(str(path)).get_signature_runner()
