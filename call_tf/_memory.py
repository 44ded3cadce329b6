"""Keeps what Python code, iterators and the like gave in a forward pass, for the backward pass.

Such ops can't be run again without repeating their side effects, and their results need not be
arrays. So those stay on the host, under the seed that the op has in that one call.
"""

import collections
import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from jax2tf._call_tf._derivatives import NoDerivativeError
from jax2tf._call_tf._graphs import has_users
from jax2tf._compat import graphs
from jax2tf._dtypes import is_differentiable

type Tensors = list[tf.Tensor]
type Eager = Callable[..., Tensors]

# JAX never says that a backward pass won't come, so the oldest entries make room for new ones.
_MAX_BYTES = 64 << 20
_ENTRY_BYTES = 16 << 10


class _Run:
    """One call of an eager function, on tape."""

    def __init__(self, fn: Eager, inputs: Sequence[tf.Tensor]) -> None:
        self._sources = [tensor for tensor in inputs if is_differentiable(tensor.dtype)]
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as self._tape:
            self._tape.watch(self._sources)
            self.outputs = fn(*inputs)
        tensors = (*self._sources, *self.outputs)
        self.size = _ENTRY_BYTES + sum(t.shape.num_elements() * t.dtype.size for t in tensors)

    def pull(self, cotangents: Sequence[tf.Tensor], *, strict: bool) -> Tensors:
        targets = [tensor for tensor in self.outputs if is_differentiable(tensor.dtype)]
        grads = self._tape.gradient(targets, self._sources, list(cotangents))
        if strict and all(grad is None for grad in grads):
            raise NoDerivativeError("a tf.py_function that leaves TensorFlow's ops")
        return [
            tf.zeros_like(source) if grad is None else tf.convert_to_tensor(grad)
            for source, grad in zip(self._sources, grads)
        ]


class _Store:
    def __init__(self) -> None:
        self._runs: collections.OrderedDict[bytes, _Run] = collections.OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def put(self, seed: tf.Tensor, run: _Run) -> Tensors:
        key = seed.numpy().tobytes()
        with self._lock:
            if key in self._runs:
                self._size -= self._runs.pop(key).size
            while self._runs and self._size > _MAX_BYTES:
                self._size -= self._runs.popitem(last=False)[1].size
            self._runs[key] = run
            self._size += run.size
        return run.outputs

    def get(self, seed: tf.Tensor) -> _Run | None:
        return self._runs.get(seed.numpy().tobytes())


_STORE = _Store()


def record(op: tf.Operation, inputs: Tensors, seed: tf.Tensor) -> Tensors:
    """Runs the op, and keeps its results."""
    if not _is_kept(op):
        return graphs.copy_op(op, inputs).outputs
    dtypes = [tensor.dtype for tensor in op.outputs]
    if op.type == "EagerPyFunc":
        fn = graphs.python_function(op)
        return tf.py_function(
            lambda seed, *args: _STORE.put(seed, _Run(fn, args)), [seed, *inputs], dtypes
        )
    outputs = graphs.copy_op(op, inputs).outputs
    return tf.py_function(
        lambda seed, *results: _STORE.put(seed, _Run(lambda: list(results), [])),
        [seed, *outputs],
        dtypes,
    )


def recall(op: tf.Operation, inputs: Tensors, seed: tf.Tensor) -> Tensors:
    """What the op gave when it was recorded with this seed. Failing that, Python code runs anew."""
    if not has_users(op):
        return []
    if not _is_kept(op):
        return graphs.copy_op(op, inputs).outputs
    fn = _as_eager(op)
    inputs = [tensor for tensor in inputs if tensor.dtype not in (tf.resource, tf.variant)]
    count = len(inputs)

    def find(seed: tf.Tensor, *args: tf.Tensor) -> _Run:
        return _STORE.get(seed) or _Run(fn, args[:count])

    return _python_op(
        lambda *args: find(*args).outputs,
        lambda *args: find(*args).pull(args[1 + count :], strict=True),
        lambda seed, *args: fn(*args),
        [seed, *inputs],
        op.outputs,
    )


def _is_kept(op: tf.Operation) -> bool:
    return has_users(op) and not any(
        tensor.dtype in (tf.resource, tf.variant) for tensor in op.outputs
    )


def _as_eager(op: tf.Operation) -> Eager:
    if op.type == "EagerPyFunc":
        return graphs.python_function(op)
    if op.type == "PyFunc":
        token, dtypes = op.get_attr("token"), op.get_attr("Tout")
        return lambda *args: tf.raw_ops.PyFunc(input=args, token=token, Tout=dtypes)
    name = op.type

    def refuse(*args: tf.Tensor) -> Tensors:
        raise RuntimeError(
            f"call_tf: the result of {name} in the forward pass is no longer held. Run that op "
            "in a call_tf of its own, outside the function that is differentiated."
        )

    return refuse


def _python_op(run: Eager, pull: Eager, fresh: Eager, inputs: Tensors, like: Tensors) -> Tensors:
    """An op that calls `run`, with the gradient `pull`. Higher derivatives come from `fresh`."""
    outputs = tf.py_function(run, inputs, [tensor.dtype for tensor in like])
    for output, model in zip(outputs, like):
        output.set_shape(model.shape)
    fresh_pull = _pullback(fresh, len(inputs))

    def gradient(op: tf.Operation, *cotangents: Any) -> list[Any]:
        given = [
            tf.zeros_like(output) if cotangent is None else tf.convert_to_tensor(cotangent)
            for output, cotangent in zip(op.outputs, cotangents)
            if is_differentiable(output.dtype)
        ]
        operands = [*op.inputs, *given]
        sources = [tensor for tensor in op.inputs if is_differentiable(tensor.dtype)]
        grads = iter(
            _python_op(pull, _pullback(fresh_pull, len(operands)), fresh_pull, operands, sources)
        )
        return [next(grads) if is_differentiable(t.dtype) else None for t in op.inputs]

    graphs.set_gradient(outputs[0].op, gradient)
    return outputs


def _pullback(fn: Eager, count: int) -> Eager:
    return lambda *args: _Run(fn, args[:count]).pull(args[count:], strict=False)
