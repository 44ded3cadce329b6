"""Changing a model's state once a request has its answer, and one request at a time."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from jax2tf._base.graphs.effects import Summary
from jax2tf._base.types import Tensors
from jax2tf._compat.tensorflow.saving import call_with_handles, scratch_copy

type Concrete = tf.types.experimental.ConcreteFunction
type Answer = dict[str, tf.Tensor]


def transaction(
    attempt: Concrete,
    specs: Sequence[tf.TensorSpec],
    commit: Callable[[list[Tensors]], None] | None,
) -> Concrete:
    """Calls `attempt`, which gives the answer and the new state, and then `commit` on the state.

    The variables that `attempt` itself assigns to are copies, until all of it has succeeded.
    Without `commit`, nothing changes.
    """
    assigned = Summary.of(attempt).written

    def serve(*inputs: tf.Tensor) -> Answer:
        copies = [scratch_copy(variable) for variable in assigned]
        answer, state = call_with_handles(attempt, inputs, assigned, copies)
        if commit is None:
            return answer
        # Once the call is inlined, it stands for its assertions, and no longer for its results.
        results = list(answer.values())
        with tf.control_dependencies([results[0].op, *map(tf.identity, results)]):
            for variable, copy in zip(assigned, copies):
                value = tf.raw_ops.ReadVariableOp(resource=copy, dtype=variable.dtype)
                variable.assign(value, read_value=False)
            commit(state)
        return answer

    return tf.function(serve, autograph=False).get_concrete_function(*specs)


def exclusive(concrete: Concrete, specs: Sequence[tf.TensorSpec], mutex: str) -> Concrete:
    """A server runs requests side by side, so those that touch the state wait for their turn."""

    def serve(*inputs: tf.Tensor) -> Answer:
        lock = tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name=mutex))
        with tf.control_dependencies([lock]):
            outputs = concrete(*inputs)
        with tf.control_dependencies(list(outputs.values())):
            released = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        with tf.control_dependencies([released]):
            return {name: tf.identity(output) for name, output in outputs.items()}

    return tf.function(serve, autograph=False).get_concrete_function(*specs)
