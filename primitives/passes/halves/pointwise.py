"""A 1x1 convolution -> a matrix product with one row for each pixel.

oneDNN wakes its threads for every convolution, but runs a small product on one core. That pays
where two lanes will use both cores, as in an inverted bottleneck, and for an image of one pixel.
A swish reads its operand twice, so its convolution stays one, which Grappler can fuse it with.
"""

import functools
import math

from jax import lax

from ...ir import Editor, Graph, Node, Pattern, Value, is_elementwise, is_static
from .cuts import is_depthwise, is_worth_halving


def pattern_for(graph: Graph) -> Pattern:
    """Expects channels last."""
    readers = graph.readers()

    def next_layer(node: Node) -> Node | None:
        """What first mixes the channels of the node's result, if nothing else reads them."""
        while len(readers[node.output]) == 1 and (reader := readers[node.output][0]):
            if not (is_elementwise(reader.op) or reader.op == "pad" or is_depthwise(reader)):
                return reader
            node = reader
        return None

    chosen: set[Node] = set()
    for first in filter(_is_pointwise, graph.walk()):
        last = next_layer(first)
        if last and _is_pointwise(last) and _is_bottleneck(first, last):
            chosen |= {first, last}
        elif math.prod(first.output.shape[1:-1]) == 1:
            chosen.add(first)
    return lambda edit, node: _to_product(edit, node) if node in chosen else None


def _is_bottleneck(first: Node, last: Node) -> bool:
    (inputs, hidden), outputs = first.inputs[1].shape[-2:], last.output.shape[-1]
    return inputs < hidden > outputs and is_worth_halving(last.inputs[0].shape, outputs)


def _is_pointwise(node: Node) -> bool:
    if node.op != "conv_general_dilated":
        return False
    params, kernel = node.params, node.inputs[1]
    steps = *params["window_strides"], *params["lhs_dilation"]
    groups = params["feature_group_count"], params["batch_group_count"]
    return (
        is_static(*kernel.shape)
        and all(size == 1 for size in (*kernel.shape[:-2], *steps, *groups))
        and all(amount == 0 for pair in params["padding"] for amount in pair)
        and all(value.dtype == "float32" for value in (*node.inputs, node.output))
    )


def _to_product(edit: Editor, conv: Node) -> Value | None:
    (x, kernel), shape = conv.inputs, conv.output.shape
    if not edit.can_rearrange(kernel):
        return None
    rows = edit.reshape(x, (math.prod(shape[:-1]), x.shape[-1]))
    matrix = edit.reshape(kernel, kernel.shape[-2:])
    precision = conv.params["precision"]  # a convolution ignores a dot algorithm
    dot = functools.partial(lax.dot, precision=precision if isinstance(precision, tuple) else None)
    with edit.settled([rows, matrix]):
        return edit.reshape(edit.apply(dot, rows, matrix), shape)
