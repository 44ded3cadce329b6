"""split(a)[i] + split(b)[i], for every i -> split(a + b)[i], as in the gates of an LSTM.

Both arrays have one shape and are cut at the same places, so the same elements meet.
"""

from ...ir import Editor, Node, Value, matches, producer


@matches("add")
def add(edit: Editor, node: Node) -> Value | None:
    left, right = (producer(value, "split") for value in node.inputs)
    if not left or not right or left.params != right.params:
        return None
    (a,), (b,) = left.inputs, right.inputs
    if a.shape != b.shape or not all(
        _only_added(edit, *p) for p in zip(left.outputs, right.outputs)
    ):
        return None
    pieces = edit.repeat(left, [edit.copy(node, [a, b], a.shape)])
    return pieces[left.outputs.index(node.inputs[0])]


def _only_added(edit: Editor, a: Value, b: Value) -> bool:
    match edit.readers[a]:
        case [Node(op="add")] as readers:
            return a is not b and edit.readers[b] == readers
    return False
