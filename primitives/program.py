"""A jaxpr, optimised for one target and ready to be emitted. Passes and rules meet only here."""

import functools
from collections.abc import Mapping, Sequence

import tensorflow as tf
from jax.extend import core

from jax2tf._base.errors import ConversionError
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import Tensors

from . import rules  # noqa: F401 (it registers them)
from .emit.empty_batch import run_guarded
from .emit.emulation import kept_from_xla
from .emit.interpreter import Fallback, Interpreter
from .ir import Graph, from_jaxpr
from .ir.profiles import Profile
from .passes.pipelines import MINIMAL, PIPELINES, Pass, optimize
from .passes.weights import int8
from .passes.weights.precompute import Weight, fold_weights
from .standalone import standalone
from .standalone.definitions import opened
from .xla_program import XlaProgram, is_rewritable

__all__ = ["Fallback", "Program", "Weight", "XlaProgram"]


class Program:
    """A jaxpr, rewritten for a target and ready to be emitted into any number of graphs.

    Args:
        jaxpr: The closed jaxpr.
        profile: The target, from `ir.profiles`.
        frozen: The arguments that never change, by position. What depends on them alone is
            computed here.
        precision: "bfloat16" to compute products and convolutions in that type, or "int8" to
            quantize the products with large frozen weights.
        prints: Whether to keep debugging prints, which run only in this process.

    Attributes:
        checks: The run-time checks. Their state follows the results of `graph` and of `for_xla`.
        weights: The arrays that the program reads in place of the frozen arguments.
        is_quantized: Whether any of them is in int8 because of `precision`.
        regions: The equations that had no plain form when the program was last emitted.
    """

    def __init__(
        self,
        jaxpr: core.Jaxpr,
        profile: Profile,
        *,
        frozen: Mapping[int, Weight] | None = None,
        precision: str | None = None,
        prints: bool = False,
    ) -> None:
        self._target = profile
        free = standalone(jaxpr, prints=prints)
        self._jaxpr = jaxpr = free.jaxpr
        self.checks = free.checks
        self.graph = graph = from_jaxpr(jaxpr)
        given = {graph.inputs[index]: weight for index, weight in (frozen or {}).items()}
        graph.frozen = frozenset(given)
        optimize(graph, PIPELINES[profile].shared, precision)
        stored = fold_weights(graph, given)
        if precision == "int8":
            stored = int8.quantize(graph, stored)
        graph.inputs = [*stored, *(value for value in graph.inputs if value not in given)]
        graph.frozen = frozenset(stored)
        self.weights = list(stored.values())
        self.is_quantized = any(value.op == int8.QUANTIZE for value in stored)
        self.regions: list[str] = []
        self._shared = graph.copy()
        optimize(graph, PIPELINES[profile].own)

    @functools.cached_property
    def for_xla(self) -> XlaProgram | None:
        """The same program over the same weights, for XLA on a CPU. None if it can have none."""
        if not is_rewritable(self._jaxpr):
            return None
        return XlaProgram(self._shared, self.graph, self.checks)

    def emit(
        self,
        args: Sequence[tf.Tensor],
        sizes: Sizes,
        weights: Sequence[tf.Tensor] = (),
        fallback: Fallback | None = None,
    ) -> Tensors:
        """Adds the program to the current graph. Equations without a rule go to `fallback`.

        Raises:
            ConversionError: There are such equations, and no `fallback`.
        """

        to_graph = functools.partial(simplified, first=PIPELINES[self._target].in_rules)

        def run(sizes: Sizes, inputs: Tensors) -> Tensors:
            interpreter = Interpreter(self._target, sizes, to_graph, fallback)
            outputs = interpreter.run(self.graph, {}, *inputs)
            self.regions = list(dict.fromkeys(interpreter.declined))
            return outputs

        inputs = self._at_boundary([*weights, *args])
        if self._target.has_onednn:
            outputs = run_guarded(run, self.graph, sizes, inputs)
        else:
            outputs = run(sizes, inputs)
        if self.regions and fallback is None:
            raise self._refusal()
        return self._at_boundary(self.checks.asserted(outputs))

    def _at_boundary(self, tensors: Tensors) -> Tensors:
        return list(map(kept_from_xla, tensors)) if self._target.has_xla else tensors

    def _refusal(self) -> ConversionError:
        lines = "".join(f"  {line}\n" for line in self.regions)
        if not self._target.has_xla:
            return ConversionError(
                f"these equations do not work in {self._target.runtime}:\n{lines}"
                "Write them with other operations."
            )
        return ConversionError(
            f"these equations have no plain TensorFlow form:\n{lines}"
            'Use backend="auto" to run them with XLA, or register a rule with '
            "jax2tf.primitives.rule."
        )


def simplified(jaxpr: core.Jaxpr, first: Sequence[Pass] = ()) -> Graph:
    """The graph of a jaxpr that a rule calls."""
    graph = from_jaxpr(opened(jaxpr, prints=True))
    optimize(graph, [*first, *MINIMAL])
    return graph
