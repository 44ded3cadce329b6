"""f(broadcast(a), b) -> f(a, b), and f(broadcast(a)) -> broadcast(f(a)).

TensorFlow's elementwise ops broadcast by themselves. An explicit BroadcastTo writes a whole array,
and stands between ops that Grappler would fuse.

An elementwise op gives equal results for equal operands, so it may run before they are repeated.
"""

from ...ir import Editor, Node, Value, broadcast_shape, is_elementwise, matches, producer, regroup


def unstretched(value: Value) -> Value:
    node = producer(value, "broadcast_in_dim")
    if node and node.inputs[0].ndim in (0, value.ndim):
        axes = node.params["broadcast_dimensions"]
        return node.inputs[0] if list(axes) == sorted(axes) else value
    return value


def through_elementwise(edit: Editor, node: Node) -> Value | None:
    if not is_elementwise(node.op) or len(node.outputs) != 1:
        return None
    operands = [unstretched(value) for value in node.inputs]
    if operands == node.inputs:
        return None
    return edit.broadcast(edit.copy(node, operands, broadcast_shape(operands)), node.output.shape)


@matches("reshape", "transpose")
def through_view(edit: Editor, node: Node) -> Value | None:
    (x,), shape = node.inputs, node.output.shape
    if (source := unstretched(x)) is x:
        return None
    if node.op == "transpose":
        moved = edit.transpose(source, node.params["permutation"]) if source.ndim else source
        return edit.broadcast(moved, shape)
    small = regroup(source.shape, x.shape, shape)
    return None if small is None else edit.broadcast(edit.reshape(source, small), shape)


PATTERNS = (through_elementwise, through_view)
