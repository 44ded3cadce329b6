"""A model's state in the form in which a TFLite file keeps it."""

from collections.abc import Collection, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jax2tf._base.jaxprs import argument_specs
from jax2tf._base.rerun import rerun

from ...capture.signature import unique_names
from ...capture.traced_model import TracedModel
from ...capture.traced_signature import TracedSignature
from .linking.variables import Variable


def state_variables(functions: Sequence[TracedSignature]) -> dict[Hashable, Variable]:
    """By the parameters' keys. None is a scalar, whose shape LiteRT would take for unknown."""
    written = {p.key: p for f in functions for p in f.traced.written if p.value.size}
    names = unique_names([parameter.name for parameter in written.values()])
    return {
        key: Variable(name, np.atleast_1d(as_real(parameter.value)))
        for name, (key, parameter) in zip(names, written.items())
    }


def as_real[Array: (np.ndarray, jax.Array)](array: Array) -> Array:
    """TFLite cannot join the parts of a complex number, so they lie along a first axis."""
    if not jnp.iscomplexobj(array):
        return array
    return array.__array_namespace__().stack([array.real, array.imag])


def with_real_state(traced: TracedModel, keys: Collection[Hashable]) -> core.Jaxpr:
    """The jaxpr that takes the parameters with these keys, and returns state, as `as_real` does."""
    places = [
        i for i, p in enumerate(traced.parameters) if p.key in keys and np.iscomplexobj(p.value)
    ]
    if not places:
        return traced.jaxpr
    specs = list(argument_specs(traced.jaxpr.in_avals))
    for index in places:
        specs[index] = jax.eval_shape(as_real, specs[index])

    def fn(*args: jax.Array) -> list[jax.Array]:
        joined = [lax.complex(x[0], x[1]) if i in places else x for i, x in enumerate(args)]
        outputs, state, _ = traced.split(rerun(traced.jaxpr, joined, {}))
        return [*outputs, *map(as_real, state)]

    return jax.make_jaxpr(fn)(*specs)
