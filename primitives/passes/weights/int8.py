"""precision="int8": x @ w -> int8_dot(x, integers, scales), for a large frozen matrix w.

    w = integers * scales * shrinkage + offsets

There is a scale for each output. The other two belong to the inputs, and are left out unless the
weights call for them. They deal with an input that is far larger than the rest, whose rounding
would wipe those out. Training allows such an input in two ways, and both show in its weights:

- They are faint. The input is then shrunk, and its weights are stretched by as much.
- They are nearly equal, so that it adds the same to every output, which a softmax ignores. Their
  common part is then an offset, which is applied in float32.

The pass runs once the weights are folded, since it depends on their values. A weight is quantized
only if all of its readers can use the integers, so that it is never stored twice.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...ir import Editor, Graph, Node, Value, sweep
from ...ir.graph import Site
from ...ir.int8 import LEVELS
from .precompute import Weight

QUANTIZE = "fused.quantize"  # never runs: it records which weight the stored parts stand for
# A smaller matrix saves less than it costs to round its input.
_FEWEST_WEIGHTS, _SHORTEST_SIDE = 2**16, 32
_FAINT = 0.5  # of the spread of a typical input's weights
_CACHED_WEIGHTS = 2**22

type Readers = Mapping[Value, Sequence[Node | None]]
type Parts = Sequence[Value]  # the integers, the scales, and perhaps the shrinkage and offsets


class _Use(NamedTuple):
    """How a weight is read: as a stack of matrices, each with this axis summed."""

    shape: tuple[int, ...]
    summed: int
    is_product: bool


def quantize(graph: Graph, stored: Mapping[Value, Weight]) -> dict[Value, Weight]:
    """Rewrites the readers of each suitable weight, and returns the weights to store instead."""
    readers = graph.readers()
    weights: dict[Value, Weight] = {}
    parts: dict[Value, Parts] = {}
    for value, weight in stored.items():
        use = _only_use(value, readers)
        if use and np.isfinite(weight.value).all():
            new = _store(value, weight, use)
            weights |= new
            _pass_down(value, list(new), readers, parts)
        else:
            weights[value] = weight
    # A sweep gives a node new operands before it offers it, so the nodes are looked up.
    rewrites = {node: parts[value] for value in parts for node in readers[value]}
    sweep(graph, [functools.partial(_rewrite, rewrites)])
    return weights


def dequantized(integers: Any, scales: Any, shrinkage: Any = None, offsets: Any = None) -> Any:
    """The weights that the parts stand for, as arrays of any library. `integers` are floats."""
    weights = integers * scales
    if shrinkage is not None:
        weights = weights * shrinkage
    return weights if offsets is None else weights + offsets


def widen_before_loops(graph: Graph) -> None:
    """For plain ops: a loop whose weights fit in the cache as floats widens them just once."""
    early: set[Node] = set()
    for loop, _ in graph.loops():
        nodes = [node for body in loop.bodies for node in body.walk()]
        products = [node for node in nodes if node.op == "fused.int8_dot"]
        weights = {node.inputs[1] for node in products}
        if weights <= graph.frozen and sum(w.known_size for w in weights) <= _CACHED_WEIGHTS:
            early.update(products)

    def widen(edit: Editor, node: Node) -> Value | None:
        if node not in early:
            return None
        x, integers, scales = node.inputs
        return edit.copy(node, [x, edit.cast(integers, np.float32), scales], node.output.shape)

    if early:
        sweep(graph, [widen])


def _only_use(value: Value, readers: Readers) -> _Use | None:
    if value.dtype != "float32" or value.known_size < _FEWEST_WEIGHTS:
        return None
    uses = _uses(value, (), readers)
    products = [use for use in uses if use and use.is_product]
    if not products or not all(use and use[:2] == products[0][:2] for use in uses):
        return None
    *_, rows, columns = products[0].shape
    is_large = rows * columns >= _FEWEST_WEIGHTS and min(rows, columns) >= _SHORTEST_SIDE
    return products[0] if is_large else None


def _uses(value: Value, stack: tuple[int, ...], readers: Readers) -> list[_Use | None]:
    """What becomes of the value, through reshapes and scans. None is a use that needs floats."""
    uses: list[_Use | None] = []
    for node in readers[value]:
        if node and (views := _views(node, value)):
            steps = value.shape[:1] if node.op == "scan" else ()
            uses += [use for view in views for use in _uses(view, (*stack, *steps), readers)]
        elif node and _is_product(node, value):
            (summed,) = node.params["dimension_numbers"][0][1]
            uses.append(_Use((*stack, *value.shape), summed, is_product=True))
        elif node and _is_lookup(node, value):
            uses.append(_Use((*stack, *value.shape), summed=1, is_product=False))
        else:
            uses.append(None)
    return uses


def _views(node: Node, value: Value) -> list[Value]:
    """The value as a reshape gives it, or its rows as the steps of a scan get them."""
    if node.op == "reshape" and node.params["dimensions"] is None:
        return node.outputs
    if node.op != "scan" or value in node.inputs[: node.params["carried"]]:
        return []
    return [row for stack, row in zip(node.inputs, node.bodies[0].inputs) if stack is value]


def _is_product(node: Node, weights: Value) -> bool:
    if node.op != "dot_general" or "HIGHEST" in str(node.params["precision"]):
        return False
    x, (contracted, batch) = node.inputs[0], node.params["dimension_numbers"]
    return (
        x is not weights
        and (x.ndim, weights.ndim, len(contracted[0]), len(batch[0])) == (2, 2, 1, 0)
        and x.dtype == node.output.dtype == "float32"
    )


def _is_lookup(node: Node, table: Value) -> bool:
    """Whether the node reads whole rows of the table, as a tied embedding does."""
    if node.op not in ("gather", "dynamic_slice") or table.ndim != 2:
        return False
    if node.params["slice_sizes"][1] != table.shape[1]:
        return False
    if node.op == "dynamic_slice":
        return True
    by_rows = lax.GatherDimensionNumbers((node.output.ndim - 1,), (0,), (0,))
    return node.params["dimension_numbers"] == by_rows


def _store(value: Value, weight: Weight, use: _Use) -> dict[Value, Weight]:
    arrays = _split(weight.value.reshape(use.shape), use.summed - 2)
    node = Node(QUANTIZE, None, [value], {}, Site())
    node.produce([jax.core.ShapedArray(array.shape, array.dtype) for array in arrays])
    key = QUANTIZE, use, (weight.key,)
    suffixes = "", "/scales", "/shrinkage", "/offsets"
    return {
        part: Weight(weight.name + suffix, array, (key, index))
        for index, (part, array, suffix) in enumerate(zip(node.outputs, arrays, suffixes))
    }


def _split(weights: np.ndarray, inputs: int) -> list[np.ndarray]:
    """The parts of a stack of matrices. The axis `inputs`, -2 or -1, is the one that is summed."""
    outputs = -1 if inputs == -2 else -2
    means = weights.mean(outputs, np.float64, keepdims=True)
    spreads = weights.std(outputs, np.float64, keepdims=True)
    is_common = abs(means) > spreads
    typical = np.median(spreads, inputs, keepdims=True)
    is_faint = spreads < _FAINT * typical
    corrections = []
    if is_common.any() or is_faint.any():
        offsets = np.where(is_common, means, 0).astype(np.float32)
        weights = weights - offsets
        peaks = abs(weights).max(outputs, keepdims=True)
        # Up to the typical spread, unless that takes one weight beyond all the others.
        with np.errstate(all="ignore"):
            ratios = np.maximum(spreads / typical, peaks / peaks.max(inputs, keepdims=True))
        shrinkage = np.where(is_faint, ratios, 1).astype(np.float32)
        weights /= np.where(shrinkage > 0, shrinkage, 1)
        corrections = [shrinkage, offsets] if is_common.any() else [shrinkage]
    scales = abs(weights).max(inputs, keepdims=True) / LEVELS
    integers = np.rint(weights / np.where(scales > 0, scales, 1)).clip(-LEVELS, LEVELS)
    return [integers.astype(np.int8), scales, *corrections]


def _pass_down(value: Value, parts: Parts, readers: Readers, found: dict[Value, Parts]) -> None:
    """Notes the parts of the value and of its views. A scan gets them as further sequences."""
    found[value] = parts
    for node in filter(None, dict.fromkeys(readers[value])):
        for view in _views(node, value):
            inner = parts
            if node.op == "scan":
                inner = [Value(jax.core.ShapedArray(p.shape[1:], p.dtype)) for p in parts]
                node.inputs += parts
                node.bodies[0].inputs += inner
            _pass_down(view, inner, readers, found)


def _rewrite(rewrites: Mapping[Node | None, Parts], edit: Editor, node: Node) -> Value | None:
    if node not in rewrites or node.op == "reshape":
        return None
    if node.op == "dot_general":
        return _product(edit, node, rewrites[node])
    return _lookup(edit, node, rewrites[node])


def _product(edit: Editor, node: Node, parts: Parts) -> Value:
    (x_summed,), (summed,) = node.params["dimension_numbers"][0]
    x = node.inputs[0] if x_summed == 1 else edit.transpose(node.inputs[0], (1, 0))
    integers, scales, *corrections = parts
    rows = [edit.reshape(part, (1, x.shape[1])) for part in corrections]
    shrunk = edit.arithmetic(lax.mul_p, x, rows[0]) if rows else x
    operands = [shrunk, integers, scales]
    y = edit.fused("fused.int8_dot", operands, node.output.shape, summed=int(summed))
    if len(rows) < 2:
        return y
    shift = edit.apply(lambda x, offsets: (x * offsets).sum(1, keepdims=True), x, rows[1])
    return edit.arithmetic(lax.add_p, y, shift)


def _lookup(edit: Editor, node: Node, parts: Parts) -> Value:
    integers, scales, *corrections = parts
    shape, fill = node.output.shape, node.params.get("fill_value")

    def rows_of(table: Value, missing: int) -> Value:
        params = {"slice_sizes": (node.params["slice_sizes"][0], table.shape[1])}
        if fill is not None:
            params["fill_value"] = table.dtype.type(missing)
        operands = [table, *node.inputs[1:]]
        return edit.copy(node, operands, (*shape[:-1], table.shape[1]), table.dtype, **params)

    def restore(*parts: jax.Array) -> jax.Array:
        integers, scales, *corrections = (jnp.array(part, ndmin=len(shape)) for part in parts)
        rows = dequantized(integers.astype(np.float32), scales, *corrections)
        return rows if fill is None else jnp.where(scales < 0, np.float32(fill), rows)

    vectors = [edit.reshape(part, shape[-1:]) for part in corrections]
    return edit.apply(restore, rows_of(integers, missing=0), rows_of(scales, missing=-1), *vectors)
