"""Convolutions over unknown sizes, in a form that JAX can differentiate.

JAX's gradient of a convolution is another one, whose padding it needs as numbers. That padding is
a number if the operand is padded beforehand, to end exactly where the last window does.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from .._base.jaxprs import CUSTOM_RULES, argument_specs, equations
from .._base.rerun import rerun

_NAME = "conv_general_dilated"


def with_separate_padding(jaxpr: core.Jaxpr) -> core.Jaxpr:
    if not any(map(_is_open, equations(jaxpr))) or any(map(_hides_one, equations(jaxpr))):
        return jaxpr
    padded = lambda *args: rerun(jaxpr, args, {_NAME: _convolve})
    return jax.make_jaxpr(padded)(*argument_specs(jaxpr.in_avals))


def _is_open(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name != _NAME or set(eqn.params["window_strides"]) <= {1}:
        return False
    operand: Any = eqn.invars[0].aval
    axes = eqn.params["dimension_numbers"].lhs_spec[2:]
    return any(jax.export.is_symbolic_dim(operand.shape[axis]) for axis in axes)


def _hides_one(eqn: core.JaxprEqn) -> bool:
    """To replace a convolution within a custom rule would lose the rule."""
    inner = equations(*core.jaxprs_in_params(eqn.params))
    return eqn.primitive.name in CUSTOM_RULES and any(e.primitive.name == _NAME for e in inner)


def _convolve(x: jax.Array, kernel: jax.Array, **params: Any) -> jax.Array:
    convolve = lax.conv_general_dilated_p.bind
    shape = jax.eval_shape(lambda *operands: convolve(*operands, **params), x, kernel).shape
    axes = zip(*(spec[2:] for spec in params["dimension_numbers"]))
    config = [(0, 0, 0)] * x.ndim
    for index, (axis, kernel_axis, result_axis) in enumerate(axes):
        low, gaps = params["padding"][index][0], params["lhs_dilation"][index] - 1
        window = (kernel.shape[kernel_axis] - 1) * params["rhs_dilation"][index] + 1
        covered = (shape[result_axis] - 1) * params["window_strides"][index] + window
        config[axis] = (low, covered - low - x.shape[axis] - (x.shape[axis] - 1) * gaps, gaps)
    unpadded = {"padding": ((0, 0),) * (x.ndim - 2), "lhs_dilation": (1,) * (x.ndim - 2)}
    return convolve(lax.pad(x, jnp.zeros((), x.dtype), config), kernel, **params | unpadded)
