"""Keeps what Python code, iterators and the like gave in a forward pass, for the backward pass.

Such ops can't be run again without repeating their side effects, and their results need not be
arrays. So those stay on the host, under the call's ticket and the seed that the op has in it.
"""

from collections.abc import Callable

import tensorflow as tf

from jax2tf._base.dtypes import is_differentiable
from jax2tf._base.types import Tensors
from jax2tf._compat.tensorflow import graphs

from . import tickets
from .tape import Tape, differentiable

_TAPE_BYTES = 16 << 10


def draw_ticket() -> tf.Tensor:
    ticket = tf.numpy_function(tickets.draw, [], tickets.TICKET.dtype)
    return tf.ensure_shape(ticket, tickets.TICKET.shape)


def record(op: tf.Operation, inputs: Tensors, seed: tf.Tensor, ticket: tf.Tensor) -> Tensors:
    """Runs the op, and keeps its results."""
    if op.type == "EagerPyFunc":
        fn, operands = graphs.python_function(op), inputs
        make_tape = lambda *args: Tape(fn, args)
    else:
        operands = graphs.copy_op(op, inputs).outputs
        make_tape = lambda *results: Tape(lambda: list(results), [])

    def keep(ticket: tf.Tensor, seed: tf.Tensor, *args: tf.Tensor) -> Tensors:
        tape = make_tape(*args)
        size = sum(t.shape.num_elements() * t.dtype.size for t in (*tape.sources, *tape.outputs))
        tickets.put(ticket.numpy(), seed.numpy().tobytes(), tape, size + _TAPE_BYTES)
        return tape.outputs

    return tf.py_function(keep, [ticket, seed, *operands], [tensor.dtype for tensor in op.outputs])


def recall(op: tf.Operation, inputs: Tensors, seed: tf.Tensor, ticket: tf.Tensor) -> Tensors:
    """What the op gave when it was recorded with this seed and ticket."""
    return _derivative(0, [ticket, seed], differentiable(inputs), [], op.outputs)


def _derivative(
    order: int, key: Tensors, sources: Tensors, cotangents: Tensors, like: Tensors
) -> Tensors:
    """An op that reads a derivative off the kept tape. Its gradient reads the next order."""
    count = len(sources)

    def read(ticket: tf.Tensor, seed: tf.Tensor, *args: tf.Tensor) -> Tensors:
        return tickets.get(ticket.numpy(), seed.numpy().tobytes()).derivative(order, args[count:])

    outputs = tf.py_function(read, [*key, *sources, *cotangents], [tensor.dtype for tensor in like])
    for output, model in zip(outputs, like):
        output.set_shape(model.shape)
    graphs.set_gradient(outputs[0].op, _gradient(order + 1, count))
    return outputs


def _gradient(order: int, count: int) -> Callable[..., list[tf.Tensor | None]]:
    def gradient(op: tf.Operation, *cotangents: tf.Tensor | None) -> list[tf.Tensor | None]:
        given = [
            tf.zeros_like(output) if cotangent is None else tf.convert_to_tensor(cotangent)
            for output, cotangent in zip(op.outputs, cotangents)
            if is_differentiable(output.dtype)
        ]
        ticket, seed, *operands = op.inputs
        earlier = operands[count:]
        grads = _derivative(order, [ticket, seed], operands[:count], [*earlier, *given], operands)
        return [None, None, *grads]

    return gradient
