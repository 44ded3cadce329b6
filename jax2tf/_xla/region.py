"""XLA regions inside a graph of plain ops."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import tensorflow as tf
from jax.extend import core

from .._base.jaxprs import argument_specs, equations
from .._base.sizes import Sizes
from .module import Module
from .target import Target


def call_region(
    jaxpr: core.Jaxpr, operands: Sequence[tf.Tensor], sizes: Sizes, target: Target
) -> list[tf.Tensor]:
    """Runs part of a program with XLA. `sizes` holds the whole program's dimension variables."""
    scope = _symbolic_scope(jaxpr)
    if scope is None:
        return Module(jaxpr, target).call(operands)
    # An operand of shape (b*h, 3) tells neither b nor h. An empty one of shape (0, b, h) does.
    dims = jax.export.symbolic_shape(", ".join(["0", *sizes.variables]), scope=scope)
    run = core.jaxpr_as_fun(jaxpr)
    extended = jax.make_jaxpr(lambda _, *args: run(*args))(
        jax.ShapeDtypeStruct(dims, jnp.float32), *argument_specs(jaxpr.in_avals)
    )
    return Module(extended, target).call([tf.zeros(sizes.shape(dims)), *operands])


def _symbolic_scope(jaxpr: core.Jaxpr) -> Any:
    mentioned = [aval.shape for aval in jaxpr.in_avals]
    for eqn in equations(jaxpr):
        mentioned += [*eqn.params.values(), *(getattr(v.aval, "shape", ()) for v in eqn.outvars)]
    dims = filter(jax.export.is_symbolic_dim, jax.tree.leaves(mentioned))
    return next((dim.scope for dim in dims), None)
