"""Turns a jaxpr into plain TensorFlow ops, one rule at a time."""

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf
from jax.extend import core

from jax2tf._base.dtypes import physical_shape, tensor_spec, to_tf
from jax2tf._base.errors import ConversionError
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import Tensors
from jax2tf._compat.jax.high_level import expanded
from jax2tf._compat.jax.jaxprs import source_line

from .. import Context, Declined
from ..ir.evaluate import bind
from ..ir.graph import Graph, Node, Value, from_jaxpr
from ..ir.profiles import Profile
from ..passes.pipelines import Options, optimize
from ..passes.weights.precompute import Weight, fold_weights
from .context import trace
from .empty_batch import run_guarded
from .emulation import kept_from_xla
from .registry import apply_rule

__all__ = ["Fallback", "Program", "Weight"]

type Fallback = Callable[[core.Jaxpr, Sequence[tf.Tensor], Sizes], Tensors]


class Program:
    """A jaxpr, rewritten for TensorFlow and ready to be emitted into any number of graphs.

    The arguments named in `frozen` never change, so what depends on them alone is computed here.
    `weights` lists the arrays that the program reads in their place. A program that is not
    `portable` may use ops that only TensorFlow's own executor has, and store weights in halves
    as `halving` allows.
    """

    def __init__(
        self,
        jaxpr: core.Jaxpr,
        profile: Profile,
        *,
        frozen: Mapping[int, Weight] | None = None,
        precision: str | None = None,
    ) -> None:
        lite, portable, halving = profile.lite, profile.portable, profile.halving
        self.graph = graph = from_jaxpr(expanded(jaxpr))
        self._lite, self._portable = lite, portable
        given = {graph.inputs[index]: weight for index, weight in (frozen or {}).items()}
        optimize(
            graph, Options(frozenset(given), precision, lite, portable=portable, halving=halving)
        )
        stored = fold_weights(graph, given)
        graph.inputs = [*stored, *(value for value in graph.inputs if value not in given)]
        self.weights = list(stored.values())
        self.regions: list[str] = []

    def emit(
        self,
        args: Sequence[tf.Tensor],
        sizes: Sizes,
        weights: Sequence[tf.Tensor] = (),
        fallback: Fallback | None = None,
    ) -> Tensors:
        """Adds the program to the current graph. Equations without a rule go to `fallback`."""

        def run(sizes: Sizes, inputs: Tensors) -> Tensors:
            emitter = _Emitter(sizes, self._lite, self._portable, fallback)
            outputs = emitter.run(self.graph, {}, *inputs)
            self.regions = list(dict.fromkeys(emitter.declined))
            return outputs

        inputs = [*weights, *args]
        if self._lite:
            outputs = run(sizes, inputs)
        else:
            inputs = list(map(kept_from_xla, inputs))
            outputs = list(map(kept_from_xla, run_guarded(run, self.graph, sizes, inputs)))
        if self.regions and fallback is None:
            raise ConversionError(
                "these equations have no plain TensorFlow form:\n"
                + "".join(f"  {line}\n" for line in self.regions)
                + (
                    "Rewrite them with other operations."
                    if self._lite
                    else 'Use backend="auto" to run them with XLA, or register a rule with '
                    "jax2tf.primitives.rule."
                )
            )
        return outputs


class _Emitter:
    def __init__(self, sizes: Sizes, lite: bool, portable: bool, fallback: Fallback | None) -> None:
        self.sizes = sizes
        self.lite = lite
        self.portable = portable
        self.declined: list[str] = []
        self._fallback = fallback
        # The user's equations whose rules are running; errors name the outermost.
        self._callers: list[Node] = []

    def call(self, jaxpr: Any, args: Sequence[tf.Tensor]) -> Tensors:
        graph = from_jaxpr(expanded(jaxpr))
        optimize(graph, Options(lite=self.lite, fuse=False))
        return self.run(graph, {}, *args)

    def run(
        self, graph: Graph, outer: MutableMapping[Value, tf.Tensor], *args: tf.Tensor
    ) -> Tensors:
        inputs = zip(graph.inputs, map(tf.convert_to_tensor, args), strict=True)
        tensors = collections.ChainMap(dict(inputs), outer)

        def read(value: Value) -> tf.Tensor:
            if value not in tensors:
                tensors[value] = _constant(value)
            return tensors[value]

        for node in graph.nodes:
            with _name_scope(node.site.scope):
                results = self._emit(node, [read(value) for value in node.inputs], tensors)
            for value, result in zip(node.outputs, results, strict=True):
                tensors[value] = _typed(result, value, node)
        return [read(value) for value in graph.outputs]

    def _emit(
        self, node: Node, operands: Tensors, tensors: MutableMapping[Value, tf.Tensor]
    ) -> Tensors:
        ctx = Context(
            self,
            node.primitive,
            [value.aval for value in node.inputs],
            [value.aval for value in node.outputs],
            {i: v.constant for i, v in enumerate(node.inputs) if v.constant is not None},
            [functools.partial(self.run, body, tensors) for body in node.bodies],
        )
        callers = self._callers
        self._callers = callers if node.bodies else [*callers, node]
        try:
            return apply_rule(node.op, ctx, operands, node.params)
        except Declined as reason:
            origin = [*callers, node][0].site.equations
            self.declined.append(f"{origin[0].primitive.name} at {source_line(*origin)}: {reason}")
            if self._fallback is None:  # go on, so that one error can list every such equation
                return [self._zeros(aval) for aval in ctx.out_avals]
            jaxpr, _ = trace(functools.partial(bind, node), ctx.in_avals)
            return self._fallback(jaxpr, operands, self.sizes)
        finally:
            self._callers = callers

    def _zeros(self, aval: Any) -> tf.Tensor:
        zero = tf.constant(np.zeros((), to_tf(aval.dtype).as_numpy_dtype))
        return tf.broadcast_to(zero, self.sizes.shape(physical_shape(aval)))


def _constant(value: Value) -> tf.Tensor:
    assert value.constant is not None
    if value.dtype == jax.dtypes.float0:
        return tf.zeros(value.shape, tf.bool)
    return tf.constant(value.constant, to_tf(value.dtype))


def _typed(result: Any, value: Value, node: Node) -> tf.Tensor:
    """Holds a rule to the type that JAX gave, and tells TensorFlow the sizes that JAX knows."""
    spec = tensor_spec(value.aval)
    tensor = tf.convert_to_tensor(result, dtype_hint=spec.dtype)
    if not spec.is_compatible_with(tensor):
        raise TypeError(
            f"the rule for {node.op} at {source_line(*node.site.equations)} returned "
            f"{tensor.dtype.name}{tensor.shape}, but JAX expects {spec.dtype.name}{spec.shape}"
        )
    if not tensor.shape.is_fully_defined():
        tensor.set_shape(spec.shape)
    return tensor


def _name_scope(scope: str) -> contextlib.AbstractContextManager[Any]:
    name = re.sub(r"[^A-Za-z0-9_./-]+", "_", scope).strip("_/-")
    return tf.name_scope(name) if name else contextlib.nullcontext()
