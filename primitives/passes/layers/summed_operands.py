"""Lets softmax and gelu use their fastest form when a matrix product sums their result.

Those forms differ from JAX's only in what such a sum hides: which members of a row that holds a
NaN or an infinity are themselves NaN.
"""

from ...ir import VIEWS, Graph, Node, Value


def mark_summed_operands(graph: Graph) -> None:
    readers = graph.readers()

    def is_summed(value: Value, axis: int) -> bool:
        return all(reader and sums(reader, value, axis) for reader in readers.get(value, ()))

    def sums(reader: Node, value: Value, axis: int) -> bool:
        if reader.op == "dot_general":
            contracted = reader.params["dimension_numbers"][0]
            return all(axis in axes for v, axes in zip(reader.inputs, contracted) if v is value)
        if reader.op == "conv_general_dilated":
            ordinary = reader.params["feature_group_count"] == 1 and reader.inputs[1] is not value
            return ordinary and axis == reader.params["dimension_numbers"].lhs_spec[1]
        if reader.op not in VIEWS:
            return False
        result = reader.output
        if reader.op == "transpose":
            return is_summed(result, list(reader.params["permutation"]).index(axis))
        same_rows = axis == value.ndim - 1 and result.shape[-1:] == value.shape[-1:]
        return same_rows and is_summed(result, result.ndim - 1)

    for node in graph.walk():
        if node.op in ("fused.softmax", "fused.gelu"):
            node.params = {"summed": is_summed(node.output, node.output.ndim - 1)}
