"""Turns a graph into plain TensorFlow ops, one rule at a time."""

import collections
import contextlib
import functools
import re
from collections.abc import Callable, MutableMapping, Sequence

import jax
import tensorflow as tf
from jax.extend import core

from jax2tf._base.dtypes import tensor_spec, to_tf
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import Tensors
from jax2tf._compat.jax.jaxprs import module_path, place, source_line

from ..ir import Graph, Node, Value, trace
from ..ir.evaluate import bind
from ..ir.profiles import Profile
from .context import Context, Declined
from .registry import apply_rule
from .tensors import zeros

type Fallback = Callable[[core.Jaxpr, Sequence[tf.Tensor], Sizes], Tensors]

_MAX_PATHS = 3


class Interpreter:
    """Adds ops to the current TensorFlow graph, and lists in `declined` what it has none for.

    `to_graph` prepares each jaxpr that a rule calls. `fallback` converts a declined equation.
    """

    def __init__(
        self,
        target: Profile,
        sizes: Sizes,
        to_graph: Callable[[core.Jaxpr], Graph],
        fallback: Fallback | None,
    ) -> None:
        self._target = target
        self._sizes = sizes
        self._to_graph = to_graph
        # The module paths of the declined equations, by their primitive and line, and the reason.
        self._declined = collections.defaultdict[tuple[str, str], dict[str, None]](dict)
        self._fallback = fallback
        # The user's equations whose rules are running; errors name the outermost.
        self._callers: list[Node] = []

    @property
    def declined(self) -> list[str]:
        """A line for each equation. Those that differ only in their module share one."""
        return [
            f"{source}{_in_modules(list(filter(None, paths)))}: {reason}"
            for (source, reason), paths in self._declined.items()
        ]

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
            with _name_scope(node.site.scope), node.settings():
                results = self._emit(node, [read(value) for value in node.inputs], tensors)
            for value, result in zip(node.outputs, results, strict=True):
                tensors[value] = _typed(result, value, node)
        return [read(value) for value in graph.outputs]

    def _emit(
        self, node: Node, operands: Tensors, tensors: MutableMapping[Value, tf.Tensor]
    ) -> Tensors:
        ctx = Context(
            node.primitive,
            [value.aval for value in node.inputs],
            [value.aval for value in node.outputs],
            {i: v.constant for i, v in enumerate(node.inputs) if v.constant is not None},
            [functools.partial(self.run, body, tensors) for body in node.bodies],
            self._target,
            self._sizes,
            lambda jaxpr, args: self.run(self._to_graph(jaxpr), {}, *args),
        )
        callers = self._callers
        self._callers = callers if node.bodies else [*callers, node]
        try:
            return apply_rule(node.op, ctx, operands, node.params)
        except Declined as reason:
            origin = [*callers, node][0].site.equations
            source = f"{origin[0].primitive.name} at {source_line(*origin)}"
            self._declined[source, str(reason)][module_path(*origin)] = None
            if self._fallback is None:  # go on, so that one error can list every such equation
                return [zeros(ctx, aval) for aval in ctx.out_avals]
            jaxpr, _ = trace(functools.partial(bind, node), ctx.in_avals)
            return self._fallback(jaxpr, operands, self._sizes)
        finally:
            self._callers = callers


def _in_modules(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - _MAX_PATHS} more" if len(paths) > _MAX_PATHS else ""
    return f" (in {', '.join(paths[:_MAX_PATHS])}{more})" if paths else ""


def _constant(value: Value) -> tf.Tensor:
    assert value.constant is not None
    if value.dtype == jax.dtypes.float0:
        return tf.zeros(value.shape, tf.bool)
    return tf.constant(value.constant, to_tf(value.dtype))


def _typed(result: object, value: Value, node: Node) -> tf.Tensor:
    """Holds a rule to the type that JAX gave, and tells TensorFlow the sizes that JAX knows."""
    spec = tensor_spec(value.aval)
    tensor = tf.convert_to_tensor(result, dtype_hint=spec.dtype)
    if not spec.is_compatible_with(tensor):
        raise TypeError(
            f"the rule for {node.op} at {place(*node.site.equations)} returned "
            f"{tensor.dtype.name}{tensor.shape}, but JAX expects {spec.dtype.name}{spec.shape}"
        )
    if not tensor.shape.is_fully_defined():
        tensor.set_shape(spec.shape)
    return tensor


def _name_scope(scope: str) -> contextlib.AbstractContextManager[object]:
    name = re.sub(r"[^A-Za-z0-9_./-]+", "_", scope).strip("_/-")
    return tf.name_scope(name) if name else contextlib.nullcontext()
