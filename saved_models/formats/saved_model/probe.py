"""Finding out, when a model is loaded, whether its XLA forms can run."""

from typing import Any

import tensorflow as tf

from jax2tf._base.graphs.effects import FORM_CHOICE

from ...store.folder import XLA_WORKS
from .state import Concrete


class XlaProbe(tf.saved_model.experimental.TrackableResource):
    """A flag that every loader sets to whether all `rehearsals` succeed.

    Once loaded, it has a variable's `assign` and `read_value`. It is no tf.Variable, since an
    initializer cannot touch one in a distribution strategy's scope, and a checkpoint would take
    it to other machines.
    """

    def __init__(self) -> None:
        super().__init__()
        self._assign(tf.constant(False))  # which makes the handle now, and not within a function
        self.rehearsals: list[Concrete] = []

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return super()._trackable_children(*args, **kwargs) | {
            "assign": tf.function(self._assign, [tf.TensorSpec((), tf.bool)], autograph=False),
            "read_value": tf.function(self.value, [], autograph=False),
        }

    def value(self) -> tf.Tensor:
        flag = tf.raw_ops.ReadVariableOp(
            resource=self.resource_handle, dtype=tf.bool, name=FORM_CHOICE
        )
        flag.set_shape(())
        return flag

    def _assign(self, value: tf.Tensor) -> None:
        tf.raw_ops.AssignVariableOp(resource=self.resource_handle, value=value)

    def _create_resource(self) -> tf.Tensor:
        return tf.raw_ops.VarHandleOp(
            dtype=tf.bool, shape=(), shared_name=XLA_WORKS, name=XLA_WORKS
        )

    def _initialize(self) -> tf.Tensor:
        as_it_is = tf.autograph.experimental.do_not_convert
        rehearse = as_it_is(lambda x: [rehearsal(x) for rehearsal in self.rehearsals])
        # A dataset is the one place where a graph can survive an error.
        survivors = tf.data.Dataset.from_tensors(0.0).map(rehearse).ignore_errors()
        works = survivors.reduce(False, as_it_is(lambda _state, _element: True))
        self._assign(works)
        return works
