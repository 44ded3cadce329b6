"""Looking through jaxprs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from .._compat.jax.jaxprs import place
from .errors import ConversionError

# Primitives that only call a jaxpr, and the parameter that holds it. Derivatives are taken by JAX
# before conversion, so custom rules and rematerialization have no part left to play.
CALLS = {
    "jit": "jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "composite": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "remat2": "jaxpr",
    "remat_opt": "fwd_jaxpr",
    "xla_metadata_call": "jaxpr",
}
CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
CALLBACKS = ("debug_print", "debug_callback", "pure_callback", "io_callback")


def nested(
    jaxprs: Iterable[core.Jaxpr], enters: Callable[[core.JaxprEqn], bool] | None = None
) -> Iterator[core.Jaxpr]:
    """Each jaxpr, and then those in the equations that `enters` picks. None comes twice."""
    pending, seen = list(jaxprs)[::-1], set()
    while pending:
        if (jaxpr := pending.pop()) not in seen:
            seen.add(jaxpr)
            yield jaxpr
            eqns = filter(enters, jaxpr.eqns)
            pending += [body for eqn in eqns for body in core.jaxprs_in_params(eqn.params)][::-1]


def equations(*jaxprs: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation, at any depth."""
    return (eqn for jaxpr in nested(jaxprs) for eqn in jaxpr.eqns)


def constants(jaxpr: core.Jaxpr) -> Iterator[Any]:
    """Every array that the function closes over, at any depth."""
    return (constant for inner in nested([jaxpr]) for constant in inner.consts)


def first_callback(jaxpr: core.Jaxpr) -> core.JaxprEqn | None:
    """An equation that calls back into Python, if there is one."""
    return next((eqn for eqn in equations(jaxpr) if eqn.primitive.name in CALLBACKS), None)


def exported_callees(jaxpr: core.Jaxpr) -> list[jax.export.Exported]:
    calls = (eqn for eqn in equations(jaxpr) if eqn.primitive.name == "call_exported")
    return [eqn.params["exported"] for eqn in calls]


def mentions_mesh(jaxpr: core.Jaxpr) -> bool:
    """Whether any equation is placed on, or split over, particular devices."""
    params = jax.tree.leaves([list(eqn.params.values()) for eqn in equations(jaxpr)])
    meshes = (getattr(param, "mesh", param) for param in params)
    return any(callee.nr_devices > 1 for callee in exported_callees(jaxpr)) or any(
        isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh) and not mesh.empty
        for mesh in meshes
    )


def refuse_callbacks(jaxpr: core.Jaxpr, destination: str) -> None:
    if eqn := first_callback(jaxpr):
        raise ConversionError(
            f"{eqn.primitive.name} at {place(eqn)} calls back into Python, which "
            f"{destination} cannot do. Remove it, or return the value and use it in TensorFlow."
        )


def argument_specs(avals: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    """What to pass to JAX's tracing functions for arguments of these types."""
    return [
        jax.ShapeDtypeStruct(
            aval.shape,
            aval.dtype,
            weak_type=aval.weak_type,
            sharding=aval.sharding if any(aval.sharding.spec) else None,
        )
        for aval in avals
    ]
