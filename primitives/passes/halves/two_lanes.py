"""f(x @ w) @ v -> f(x @ w1) @ v1 + f(x @ w2) @ v2, each with half of the hidden features.

TensorFlow runs a chain of ops one at a time, and its cores idle while an op wakes them or uses only
one of them. Two independent chains fill each other's gaps, and each keeps its arrays in one core's
cache. The weights are cut at export.

This is sound wherever `operand_cuts` finds that every op between the layers keeps the halves apart:
attention's heads, a perceptron's activation, a bottleneck's depthwise convolution. Layers that
share an input, such as queries, keys and values, become one product in each lane.
"""

import collections
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...ir import Editor, Node, Pattern, Value, both_orders, constant, matches, producer
from .cuts import Cut, compute_half, is_worth_halving, operand_cuts, take_half

_FEWEST_WEIGHTS = 2**16  # in the closing layer; below this, twice the ops cost more than the gaps
_LONGEST_CHAIN = 100  # ops between the layers; an unrolled loop would overflow the stack


class _Dense(NamedTuple):
    product: Node
    x: Value
    weights: Value
    bias: Value | None


class _Plan(NamedTuple):
    cuts: Mapping[Value, Cut]  # of each array that is halved, operands first
    openings: Mapping[Value, _Dense]  # the layers that the lanes start from


def patterns(*, by_work: bool) -> Sequence[Pattern]:
    return functools.partial(split, by_work), join_residual


def split(by_work: bool, edit: Editor, node: Node) -> Value | None:
    closing = _dense(edit, node.output)
    if not closing or closing.x.shape[1] % 2:
        return None
    cut = Cut(1, closing.x.shape[1] // 2)
    plan = _plan(edit, closing, cut)
    if not plan or not plan.openings or not _pays(closing, plan, by_work):
        return None

    def lane(half: int) -> Value:
        weights = take_half(edit, closing.weights, cut.on(0), half)
        hidden = _compute(edit, plan, half)[closing.x]
        return edit.copy(closing.product, [hidden, weights], node.output.shape)

    first = edit.fused("fused.bias_add", [lane(0), closing.bias]) if closing.bias else lane(0)
    return edit.fused("fused.lanes", [first, lane(1)])


@matches("add")
def join_residual(edit: Editor, node: Node) -> Value | None:
    """One pass adds up the lanes and the residual."""
    for total, other in both_orders(node):
        lanes = producer(total, "fused.lanes")
        if lanes and other.shape == total.shape and not edit.is_shared(total):
            return edit.fused("fused.lanes", [*lanes.inputs, other])
    return None


def _dense(edit: Editor, y: Value) -> _Dense | None:
    """The layer with frozen weights that gives y, if y is its end."""
    biased = producer(y, "fused.bias_add")
    product = producer(biased.inputs[0] if biased else y, "dot_general")
    if not product or any(value.dtype != "float32" for value in (*product.inputs, y)):
        return None
    (x, weights), (summed, _) = product.inputs, product.params["dimension_numbers"]
    if (x.ndim, weights.ndim, *map(tuple, summed)) != (2, 2, (1,), (0,)):
        return None
    if edit.is_fixed(x) or not edit.can_rearrange(weights):
        return None
    if not biased:
        awaits_bias = any(reader and reader.op == "fused.bias_add" for reader in edit.readers[y])
        return None if awaits_bias else _Dense(product, x, weights, None)
    if edit.is_shared(product.output) or not edit.is_fixed(biased.inputs[1]):
        return None
    return _Dense(product, x, weights, biased.inputs[1])


def _pays(closing: _Dense, plan: _Plan, by_work: bool) -> bool:
    hidden, outputs = closing.weights.shape
    is_attention = any(map(_is_batched_product, plan.cuts))
    if hidden < outputs and not is_attention:
        return False  # adding up the lanes' wide results would cost too much
    if is_attention or not by_work:
        return hidden * outputs >= _FEWEST_WEIGHTS
    return is_worth_halving(closing.x.shape, outputs)


def _is_batched_product(value: Value) -> bool:
    product = producer(value, "dot_general")
    return bool(product and product.params["dimension_numbers"][1][0])


def _plan(edit: Editor, closing: _Dense, cut: Cut) -> _Plan | None:
    cuts: dict[Value, Cut] = {}
    openings: dict[Value, _Dense] = {}
    whole: set[Value] = set()

    def visit(value: Value, cut: Cut | None, depth: int = 0) -> bool:
        if cut is None:
            whole.add(value)
            return True
        if value in cuts:
            return cuts[value] == cut
        if edit.is_fixed(value):
            possible = edit.is_own_weight(value)
        elif cut.axis == 1 and (layer := _dense(edit, value)):
            openings[value] = layer
            possible = visit(layer.x, None)
        elif depth < _LONGEST_CHAIN and value.node and (wanted := operand_cuts(value, cut)):
            possible = all(visit(v, c, depth + 1) for v, c in zip(value.node.inputs, wanted))
        else:
            possible = False
        cuts[value] = cut
        return possible

    if not visit(closing.x, cut) or not whole.isdisjoint(cuts):
        return None
    # An array that anything else needs would be computed twice. One made in this sweep has no
    # readers on record.
    inside = {value.node for value in cuts if value.node}
    readers = {r for node in inside for value in node.outputs for r in edit.readers[value]}
    on_record = all(edit.readers[value] for value in cuts)
    return _Plan(cuts, openings) if on_record and readers - inside == {closing.product} else None


def _compute(edit: Editor, plan: _Plan, half: int) -> dict[Value, Value]:
    """One half of each array in the plan."""
    halves: dict[Value, Value] = {}
    alike = collections.defaultdict(list)
    for value, layer in plan.openings.items():
        alike[layer.x, layer.product.params["precision"]].append(value)
    for values in alike.values():
        layers = [(plan.openings[value], plan.cuts[value]) for value in values]
        halves.update(zip(values, _in_one_product(edit, layers, half)))

    for value, cut in plan.cuts.items():
        if edit.is_fixed(value):
            halves[value] = take_half(edit, value, cut, half)
        elif value.node and value not in halves:
            operands = [halves.get(operand, operand) for operand in value.node.inputs]
            halves[value] = compute_half(edit, value, cut, operands)
    return halves


def _in_one_product(edit: Editor, layers: Sequence[tuple[_Dense, Cut]], half: int) -> list[Value]:
    """One half of each of these layers, which share an input and a precision."""
    weights, biases = [], []
    for layer, cut in layers:
        bias = layer.bias or constant(np.zeros(layer.weights.shape[1], np.float32))
        weights.append(take_half(edit, layer.weights, cut, half))
        biases.append(take_half(edit, bias, cut.on(0), half))

    first, widths = layers[0][0], [part.shape[1] for part in weights]
    rows = first.x.shape[0]
    y = edit.copy(first.product, [first.x, edit.concatenate(weights, 1)], (rows, sum(widths)))
    if any(layer.bias for layer, _ in layers):
        y = edit.fused("fused.bias_add", [y, edit.concatenate(biases, 0)])
    starts = itertools.accumulate(widths, initial=0)
    return [edit.slice(y, (0, start), (rows, width)) for start, width in zip(starts, widths)]
