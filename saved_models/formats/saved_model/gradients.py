"""JAX's gradient for the inputs of a model whose weights are frozen."""

import functools
import operator
from collections.abc import Hashable, Mapping

import numpy as np
import tensorflow as tf

from jax2tf._base.dtypes import is_differentiable, to_tf
from jax2tf._base.graphs.walk import BRANCHES, LOOPS, walk
from jax2tf._base.jaxprs import CUSTOM_RULES, equations
from jax2tf._base.types import Tensors
from jax2tf._convert import Computation, ComputationOptions
from jax2tf._xla import Target
from jax2tf.primitives.ir.graph import Value
from jax2tf.primitives.passes.weights.int8 import QUANTIZE
from jax2tf.primitives.program import Weight

from ...capture.traced_signature import TracedSignature
from ...store.folder import XLA_OP
from .smoothness import is_smooth
from .unfolding import Recipe, Unfolding
from .variables import Variables

# TensorFlow has no gradient for these, or none that jit_compile=True accepts.
_OBSTACLES = frozenset({XLA_OP, "Bitcast", "StopGradient", *LOOPS, *BRANCHES})
# A second derivative is about ten times the size of its program, and slows each save and load.
_MAX_EQUATIONS_FOR_SECOND_ORDER = 50
# A long gradient is many times quicker to save and to load as one XLA op. No server runs it, and
# TensorFlow in Python always has XLA.
_MAX_EQUATIONS_FOR_PLAIN_OPS = 200


class InputGradient:
    """Gives a signature JAX's gradient, unless TensorFlow's own is sure to be the same.

    `folded` has the keys of the weights that the forward program reads in place of the author's.
    """

    def __init__(
        self,
        function: TracedSignature,
        backend: str,
        target: Target,
        folded: Mapping[Value, Hashable],
    ) -> None:
        self._function, self._folded = function, folded
        self._jaxpr, self._parameters = function.traced.jaxpr, function.traced.parameters
        length = len(list(equations(self._jaxpr)))
        if backend == "auto" and length > _MAX_EQUATIONS_FOR_PLAIN_OPS:
            backend = "xla"
        is_short = length <= _MAX_EQUATIONS_FOR_SECOND_ORDER
        options = ComputationOptions(
            backend, target, saves_second_order=is_short and backend != "xla", prints=False
        )
        with function.dtypes():
            self._computation = Computation(self._jaxpr, options, fixed=len(self._parameters))

    def attach(
        self,
        results: Tensors,
        args: Tensors,
        stored: Mapping[Hashable, tf.Tensor],
        variables: Variables,
    ) -> Tensors:
        """`results` came from `args` and the weights `stored`, in the current graph."""
        if not self._is_needed():
            return results
        unfolding, stored = self._unfolding(), dict(stored)
        recipes: list[Recipe] = []
        for index, parameter in enumerate(self._parameters):
            key = parameter.key
            if key in stored:
                recipes.append(operator.itemgetter(key))
            elif not self._computation.gradient_reads(index):
                recipes.append(functools.partial(_zeros, parameter.value))
            elif recipe := unfolding.recipe(key):
                recipes.append(recipe)
            else:  # it is lost in folding, so the model needs a copy
                variables.add(Weight(parameter.name, parameter.value, key))
                (stored[key],) = variables.read([key])
                recipes.append(operator.itemgetter(key))
        return self._computation.attach_gradient(
            results, args, lambda: [recipe(stored) for recipe in recipes]
        )

    def _is_needed(self) -> bool:
        specs = self._function.inputs.values()
        if not (self._computation.varies and any(is_differentiable(s.dtype) for s in specs)):
            return False
        if any(value.op == QUANTIZE for value in self._folded):  # rounding has no useful gradient
            return True
        if any(op.type in _OBSTACLES for op in walk(tf.compat.v1.get_default_graph())):
            return True
        return not is_smooth(self._jaxpr, self._computation.varied_args)

    def _unfolding(self) -> Unfolding:
        # A rule of one operand cannot see a weight.
        rules = [eqn for eqn in equations(self._jaxpr) if eqn.primitive.name in CUSTOM_RULES]
        return Unfolding(
            self._folded,
            {parameter.key: parameter.value for parameter in self._parameters},
            forward_only=all(len(eqn.invars) == 1 for eqn in rules),
        )


def _zeros(like: np.ndarray, stored: Mapping[Hashable, tf.Tensor]) -> tf.Tensor:
    return tf.zeros(like.shape, to_tf(like.dtype))
