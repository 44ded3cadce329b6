"""Applying patterns to a graph in one forward sweep."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from .axes import Dim
from .evaluate import can_store
from .graph import DType, Graph, Node, Value, constant, inline, trace
from .matching import broadcast_shape, producer
from .traits import is_plain

# A pattern returns what replaces the node's results, or None to leave the node alone.
type Pattern = Callable[[Editor, Node], Value | Sequence[Value] | None]
type Reader = Callable[[Node | None], bool]


def matches(*ops: str, dtype: str | None = None) -> Callable[[Pattern], Pattern]:
    """Offers a pattern only the nodes of these ops, and if `dtype` is given, of that type."""

    def restrict(pattern: Pattern) -> Pattern:
        @functools.wraps(pattern)
        def restricted(edit: Editor, node: Node) -> Value | Sequence[Value] | None:
            fits = node.op in ops and (dtype is None or node.output.dtype == dtype)
            return pattern(edit, node) if fits else None

        return restricted

    return restrict


def sweep(graph: Graph, patterns: Sequence[Pattern]) -> None:
    """Offers each node, and each node that a pattern adds, to the patterns in order."""
    Editor(graph, patterns).rebuild(graph)
    remove_dead_nodes(graph, set())


def remove_dead_nodes(graph: Graph, live: set[Value]) -> None:
    live.update(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if node.has_effects or not live.isdisjoint(node.outputs):
            kept.append(node)
            if node.op == "scan":
                _prune_scan(node, live)
            else:
                for body in node.bodies:
                    remove_dead_nodes(body, live)
            live.update(node.inputs)
    graph.nodes = kept[::-1]


def _prune_scan(node: Node, live: set[Value]) -> None:
    """Drops the stacked results that nothing reads, and then the sequences that no step reads."""
    (body,), carried = node.bodies, node.params["carried"]
    node.outputs, body.outputs = _live_pairs(node.outputs, body.outputs, carried, live)
    remove_dead_nodes(body, live)
    body.inputs, node.inputs = _live_pairs(body.inputs, node.inputs, carried, live)


def _live_pairs(
    values: list[Value], partners: list[Value], carried: int, live: set[Value]
) -> tuple[list[Value], list[Value]]:
    kept = [i for i, value in enumerate(values) if i < carried or value in live]
    return [values[i] for i in kept], [partners[i] for i in kept]


class Editor:
    """Builds the rewritten graph. Equal nodes are built once."""

    def __init__(self, graph: Graph, patterns: Sequence[Pattern]) -> None:
        self._patterns = patterns
        self._fixed = set(graph.frozen)
        self._recomputed: set[Value] = set()  # fixed, but not stored: dequantized weights, say
        self.readers = graph.readers()  # as they were before the sweep
        self._uses = collections.Counter({v: len(nodes) for v, nodes in self.readers.items()})
        self._replaced: dict[Value, Value] = {}
        self._scalars: dict[Hashable, Value] = {}
        self._built: collections.ChainMap[Hashable, list[Value]] = collections.ChainMap()
        self._settled: frozenset[Value] = frozenset()
        self._nodes: list[Node] = []
        self._current: Node

    def rebuild(self, graph: Graph) -> None:
        outer = self._nodes, self._built
        self._nodes, self._built = [], self._built.new_child()
        for node in graph.nodes:
            node.inputs = [self._latest(value) for value in node.inputs]
            for body in node.bodies:
                self.rebuild(body)
            self._current = node
            self._substitute(node)
        graph.nodes, graph.outputs = self._nodes, [self._latest(v) for v in graph.outputs]
        self._nodes, self._built = outer

    def is_fixed(self, value: Value) -> bool:
        """Whether the value is known before any input is, so that work on it is free."""
        return value.constant is not None or value in self._fixed

    def is_shared(self, value: Value) -> bool:
        """An estimate, for deciding what pays; no pattern's soundness rests on it."""
        return self._uses[value] > 1

    def is_own_weight(self, value: Value, agrees: Reader | None = None) -> bool:
        """Whether the value is fixed, and nothing needs it but one reader, or those that agree."""
        view, readers = producer(value, "reshape", "transpose"), self.readers[value]
        agreed = bool(agrees and readers and all(map(agrees, readers)))
        unshared = self.is_fixed(value) and (agreed or not self.is_shared(value))
        return unshared and (view is None or self.is_own_weight(view.inputs[0]))

    def can_rearrange(self, value: Value, agrees: Reader | None = None) -> bool:
        """Whether a rearranged copy would be stored in the value's place, at no cost to a call."""
        return self.is_own_weight(value, agrees) and value not in self._recomputed

    def is_settled(self, view: Value) -> bool:
        """Whether a pattern put this view here, so that moving it on would undo that work."""
        return view in self._settled

    @contextlib.contextmanager
    def settled(self, views: Iterable[Value]) -> Iterator[None]:
        before = self._settled
        self._settled = before.union(views)
        yield
        self._settled = before

    def copy(
        self,
        node: Node,
        inputs: Sequence[Value],
        shape: Sequence[Dim],
        dtype: DType = None,
        /,
        **params: Any,
    ) -> Value:
        """The same operation on other operands, with some parameters changed."""
        unplaced = {key: None for key in ("sharding", "out_sharding") if key in node.params}
        params = node.params | unplaced | params
        return self._add(node.op, node.primitive, inputs, shape, dtype or node.output.dtype, params)

    def fused(
        self, op: str, inputs: Sequence[Value], shape: Sequence[Dim] | None = None, **params: Any
    ) -> Value:
        """A node of our own, by default of its first operand's type."""
        shape = inputs[0].shape if shape is None else shape
        return self._add(op, None, inputs, shape, inputs[0].dtype, params)

    def arithmetic(self, primitive: core.Primitive, *inputs: Value) -> Value:
        params = {"out_dtype": None} if primitive is lax.mul_p else {}
        shape = broadcast_shape(inputs)
        return self._add(primitive.name, primitive, inputs, shape, inputs[0].dtype, params)

    def scalar(self, number: float, dtype: DType) -> Value:
        return self._latest(constant(np.asarray(number, dtype)))

    def cast(self, x: Value, dtype: DType) -> Value:
        params = {"new_dtype": np.dtype(dtype), "weak_type": False, "sharding": None}
        return self._unary(lax.convert_element_type_p, x, x.shape, params, dtype)

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        params = {"new_sizes": tuple(shape), "dimensions": None, "sharding": None}
        return self._unary(lax.reshape_p, x, shape, params)

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        order = tuple(map(int, order))
        return self._unary(lax.transpose_p, x, [x.shape[i] for i in order], {"permutation": order})

    def broadcast(self, x: Value, shape: Sequence[Dim]) -> Value:
        """Stretches a scalar, or the unit axes of an array of the same rank."""
        axes = tuple(range(x.ndim))
        params = {"shape": tuple(shape), "broadcast_dimensions": axes, "sharding": None}
        return self._unary(lax.broadcast_in_dim_p, x, shape, params)

    def slice(self, x: Value, starts: Sequence[int], sizes: Sequence[Dim]) -> Value:
        limits = tuple(start + size for start, size in zip(starts, sizes))
        params = {"start_indices": tuple(starts), "limit_indices": limits, "strides": None}
        return self._unary(lax.slice_p, x, sizes, params)

    def concatenate(self, parts: Sequence[Value], axis: int) -> Value:
        return self.apply(lambda *parts: lax.concatenate(parts, axis), *parts)

    def repeat(self, node: Node, inputs: Sequence[Value]) -> list[Value]:
        """All the results of the same operation on other operands of the same types."""
        again = dataclasses.replace(node, inputs=list(inputs))
        again.produce([value.aval for value in node.outputs])
        return self._insert(again)

    def apply(self, fn: Callable[..., jax.Array], *inputs: Value) -> Value:
        """The result of a JAX function without control flow."""
        nodes: list[Node] = []
        jaxpr, _ = trace(fn, [value.aval for value in inputs])
        (result,) = inline(jaxpr, inputs, nodes, self._current.site)
        for node in nodes:
            node.inputs = [self._latest(value) for value in node.inputs]
            self._substitute(node)
        return self._latest(result)

    def _substitute(self, node: Node) -> None:
        for old, new in zip(node.outputs, self._insert(node), strict=True):
            if new is not old:
                self._replaced[old] = new
                self._uses[new] += self._uses[old] - node.inputs.count(new)

    def _unary(
        self,
        primitive: core.Primitive,
        x: Value,
        shape: Sequence[Dim],
        params: dict[str, Any],
        dtype: DType = None,
    ) -> Value:
        return self._add(primitive.name, primitive, [x], shape, dtype or x.dtype, params)

    def _add(
        self,
        op: str,
        primitive: core.Primitive | None,
        inputs: Sequence[Value],
        shape: Sequence[Dim],
        dtype: DType,
        params: dict[str, Any],
    ) -> Value:
        node = Node(op, primitive, list(inputs), params, self._current.site)
        node.produce([jax.core.ShapedArray(tuple(shape), dtype)])
        return self._insert(node)[0]

    def _insert(self, node: Node) -> list[Value]:
        if not is_plain(node):
            self._nodes.append(node)
            return node.outputs
        key = _identity(node)
        if key not in self._built:
            self._built[key] = self._rewrite(node)
        return self._built[key]

    def _rewrite(self, node: Node) -> list[Value]:
        for pattern in self._patterns:
            if (result := pattern(self, node)) is not None:
                results = [result] if isinstance(result, Value) else result
                return list(map(self._latest, results))
        self._nodes.append(node)
        if node.inputs and all(map(self.is_fixed, node.inputs)):
            self._fixed.update(
                value for value in node.outputs if all(isinstance(d, int) for d in value.shape)
            )
            if not (can_store(node) and self._recomputed.isdisjoint(node.inputs)):
                self._recomputed.update(node.outputs)
        return node.outputs

    def _latest(self, value: Value) -> Value:
        if value.constant is not None and value.constant.ndim == 0:
            return self._scalars.setdefault((value.dtype, value.constant.tobytes()), value)
        return self._replaced.get(value, value)


def _identity(node: Node) -> Hashable:
    # Arrays and other unhashable parameters are equal only to themselves.
    try:
        hash(params := tuple(node.params.items()))
    except TypeError:
        return node
    return node.op, tuple(node.inputs), params, tuple(value.shape for value in node.outputs)
