"""The common ops on a variable, as functions of its value."""

from collections.abc import Callable

import tensorflow as tf

# Each takes the op, the variable's value, and the op's other inputs; it gives the op's outputs.
VARIABLE_READS: dict[str, Callable[..., list[tf.Tensor]]] = {
    "ReadVariableOp": lambda op, value: [value],
    "ResourceGather": lambda op, value, indices: [
        tf.gather(value, indices, batch_dims=op.get_attr("batch_dims"))
    ],
    "ResourceGatherNd": lambda op, value, indices: [tf.gather_nd(value, indices)],
    "VariableShape": lambda op, value: [tf.shape(value, op.outputs[0].dtype)],
    "VarIsInitializedOp": lambda op, value: [tf.constant(True)],
    "DisableCopyOnRead": lambda op, value: [],
}

# Each takes the variable's value and the op's operand, and gives the new value.
VARIABLE_WRITES: dict[str, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    "AssignVariableOp": lambda value, operand: operand,
    "AssignAddVariableOp": tf.add,
    "AssignSubVariableOp": tf.subtract,
}
