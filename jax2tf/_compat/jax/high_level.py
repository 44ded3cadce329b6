"""The steps that JAX takes between tracing a function and lowering its primitives."""

from jax._src import core
from jax._src.interpreters import partial_eval
from jax._src.state import discharge


def expanded(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """The same jaxpr without high-level primitives, or Refs of its own making.

    Functions such as `jnp.searchsorted` and `lax.custom_root` trace to a high-level primitive.
    """
    if jaxpr.is_high:
        jaxpr = partial_eval.lower_jaxpr2(jaxpr)
    if any(isinstance(effect, core.InternalMutableArrayEffect) for effect in jaxpr.effects):
        jaxpr = discharge.discharge_state(jaxpr, should_discharge=False)
    return jaxpr


def without_dead_code(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """What is left for `jax.jit` to compile, with all of the arguments."""
    return partial_eval.dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def as_call(eqn: core.JaxprEqn, body: core.Jaxpr) -> core.JaxprEqn:
    """An equation that calls `body` on the operands of `eqn`, and keeps its source line."""
    return eqn.replace(primitive=core.eval_jaxpr_p, params={"call_jaxpr": body})
