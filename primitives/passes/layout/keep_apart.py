"""f(g(x)) -> f(fused.apart(g(x))), to stop a fusion into oneDNN that costs more than it saves.

`fused.apart` is an identity that Grappler does not see through, so no value changes.
"""

from ...ir import Editor, Node, Value, both_orders, matches, producer
from ...ir.cost import is_small, size_per_example

_LONG_SUM = 384  # terms; with fewer, a pass of its own for the bias costs too much


@matches("mul", dtype="float32")
def swish(edit: Editor, node: Node) -> Value | None:
    """x * sigmoid(x), unless it can join the convolution that makes x."""
    for x, gate in both_orders(node):
        if (sigmoid := producer(gate, "logistic")) and sigmoid.inputs[0] is x and is_small(x.shape):
            biased = producer(x, "fused.bias_add")
            if not (biased and producer(biased.inputs[0], "conv_general_dilated")):
                return edit.copy(node, [x, edit.fused("fused.apart", [gate])], x.shape)
    return None


def bias(edit: Editor, node: Node) -> Value | None:
    """x @ w + b with one row for each example."""
    product = _biased_product(edit, node)
    return _part(edit, node) if product and size_per_example(node.output.shape[:1]) <= 1 else None


def bias_of_long_sums(edit: Editor, node: Node) -> Value | None:
    """x @ w + b with long rows in x, unless a residual can join it.

    The bare product's kernel streams its weights faster, and needs no compiling for a new shape.
    """
    product = _biased_product(edit, node)
    if not product or any(reader.op == "add" for reader in _readers(edit, node)):
        return None
    is_long = product.inputs[1].known_size >= _LONG_SUM * node.inputs[1].known_size
    return _part(edit, node) if is_long else None


def _biased_product(edit: Editor, node: Node) -> Node | None:
    """The product to which the node adds a bias, unless a gelu can join them."""
    if node.op != "fused.bias_add" or node.output.dtype != "float32":
        return None
    joins_gelu = any(reader.op.endswith("gelu") for reader in _readers(edit, node))
    return None if joins_gelu else producer(node.inputs[0], "dot_general")


def _readers(edit: Editor, node: Node) -> list[Node]:
    return [reader for reader in edit.readers[node.output] if reader]


def _part(edit: Editor, node: Node) -> Value:
    y, b = node.inputs
    return edit.copy(node, [edit.fused("fused.apart", [y]), b], y.shape)
