"""Looking through jaxprs."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from .._compat.jax.jaxprs import source_line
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


def equations(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """Every equation, with those of nested jaxprs. A jaxpr that is used twice is read once."""
    pending, seen = [jaxpr], set()
    while pending:
        for eqn in pending.pop().eqns:
            yield eqn
            for inner in core.jaxprs_in_params(eqn.params):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    pending.append(inner)


def first_callback(jaxpr: Any) -> core.JaxprEqn | None:
    """An equation that calls back into Python, if there is one."""
    return next((eqn for eqn in equations(jaxpr) if eqn.primitive.name in CALLBACKS), None)


def exported_callees(jaxpr: Any) -> list[jax.export.Exported]:
    calls = (eqn for eqn in equations(jaxpr) if eqn.primitive.name == "call_exported")
    return [eqn.params["exported"] for eqn in calls]


def mentions_mesh(jaxpr: Any) -> bool:
    """Whether any equation is placed on, or split over, particular devices."""
    params = jax.tree.leaves([list(eqn.params.values()) for eqn in equations(jaxpr)])
    meshes = (getattr(param, "mesh", param) for param in params)
    return any(callee.nr_devices > 1 for callee in exported_callees(jaxpr)) or any(
        isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh) and not mesh.empty
        for mesh in meshes
    )


def refuse_callbacks(jaxpr: Any, destination: str) -> None:
    if eqn := first_callback(jaxpr):
        raise ConversionError(
            f"{eqn.primitive.name} at {source_line(eqn)} calls back into Python, which "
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
