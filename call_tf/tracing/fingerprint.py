"""Whether two traces are the same program, so that what was derived from one serves the other."""

import hashlib
from collections.abc import Hashable, Iterator

import tensorflow as tf

from jax2tf._base.graphs.walk import CALLS, bodies
from jax2tf._compat.tensorflow.graphs import gradient_function, has_custom_gradient

from ..types import Concrete


def fingerprint(concrete: Concrete) -> Hashable:
    """Equal only for the same ops and constants, on the very same variables and tensors.

    Python code that the graph calls later is never equal: each trace registers it under a new name.
    """
    return tuple(tensor.ref() for tensor in concrete.captured_inputs), tuple(_parts(concrete.graph))


def _parts(graph: tf.Graph) -> Iterator[Hashable]:
    # Graphs and Python functions compare by identity.
    digest = hashlib.sha256()
    for op in graph.get_operations():
        node = op.node_def
        inner = bodies(op)
        for body, _ in inner:
            # A tf.function keeps its graph. Loops and branches get new ones, with new names.
            yield body if op.type in CALLS else tuple(_parts(body))
        if inner:
            for value in node.attr.values():
                if value.HasField("func") or value.list.func:
                    value.Clear()
        if has_custom_gradient(op):
            yield gradient_function(op)
        digest.update(node.SerializeToString(deterministic=True))
    yield digest.digest()
    yield tuple(tensor.name for tensor in graph.inputs)
    yield tuple(tensor.name for tensor in graph.outputs)
