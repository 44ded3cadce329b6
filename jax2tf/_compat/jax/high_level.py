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
