"""A jaxpr that the passes have made faster for XLA's CPU compiler."""

import functools
from collections.abc import Mapping

import jax
from jax import lax
from jax.extend import core

from jax2tf._base.jaxprs import CALLBACKS, argument_specs, equations, mentions_mesh
from jax2tf._compat.jax.jaxprs import dimension_variables

from .ir import Graph, from_jaxpr
from .ir.to_jax import to_jaxpr
from .passes.pipelines import XLA, optimize
from .passes.xla import estimate
from .standalone import Checks

# These depend on more than their operands and parameters, which is all that the graph keeps.
_OPAQUE = frozenset({*CALLBACKS, "call_tf", "call_exported", "shard_map", "xla_metadata_call"})
_MULTIPLYING = frozenset({"dot_general", "conv_general_dilated"})
# The least gains, as ratios, for which a second form or a rewritten program is worth having.
_WORTH_A_FORM, _WORTH_A_REWRITE = 1.02, 1.1


class XlaProgram:
    """The XLA form of a `Program`. It takes the program's weights, and then its arguments.

    XLA drops assertions, so whoever calls it passes its results through `checks.asserted`.
    """

    def __init__(self, shared: Graph, plain: Graph, checks: Checks) -> None:
        optimize(shared, XLA.own)
        self._graph, self._plain, self.checks = shared, plain, checks

    @functools.cached_property
    def jaxpr(self) -> core.Jaxpr:
        return to_jaxpr(self._graph)

    @property
    def length(self) -> int:
        """The number of nodes, with which the time to compile grows."""
        return sum(1 for _ in self._graph.walk())

    def seconds(self, sizes: Mapping[str, int]) -> tuple[float, float]:
        """Estimates of the plain ops' time and of XLA's, for these dimension variables."""
        plain = estimate.seconds(self._plain, estimate.PLAIN, sizes)
        return plain, estimate.seconds(self._graph, estimate.XLA, sizes)

    def gain(self, sizes: Mapping[str, int]) -> float:
        plain, compiled = self.seconds(sizes)
        return plain / compiled

    def pays(self, sizes: Mapping[str, int]) -> bool:
        return self.gain(sizes) >= _WORTH_A_FORM


def is_rewritable(jaxpr: core.Jaxpr) -> bool:
    """Whether the program means the same after it has been a graph."""
    has_opaque = any(eqn.primitive.name in _OPAQUE for eqn in equations(jaxpr))
    return not (jaxpr.effects or has_opaque or mentions_mesh(jaxpr))


def faster_on_cpu(jaxpr: core.Jaxpr, default: core.Jaxpr | None = None) -> core.Jaxpr | None:
    """A jaxpr that takes the passes' result on a CPU, and `default` or `jaxpr` anywhere else.

    None if the passes gain too little.
    """
    if not any(eqn.primitive.name in _MULTIPLYING for eqn in equations(jaxpr)):
        return None
    if not is_rewritable(jaxpr):
        return None
    graph = from_jaxpr(jaxpr)
    before = _seconds(graph)
    try:
        optimize(graph, [*XLA.shared, *XLA.own])
        if all(old < _WORTH_A_REWRITE * new for old, new in zip(before, _seconds(graph))):
            return None
        cpu, other = core.jaxpr_as_fun(to_jaxpr(graph)), core.jaxpr_as_fun(default or jaxpr)
    except jax.errors.InconclusiveDimensionOperation:  # JAX cannot prove that the new shapes fit
        return None
    either = functools.partial(lax.platform_dependent, cpu=cpu, default=other)
    return jax.make_jaxpr(either)(*argument_specs(jaxpr.in_avals))


def _seconds(graph: Graph) -> list[float]:
    """The time if each open size is 1, and if each is larger."""
    names = {name for x in graph.inputs for dim in x.shape for name in dimension_variables(dim)}
    return [estimate.seconds(graph, estimate.XLA, dict.fromkeys(names, size)) for size in (1, 16)]
