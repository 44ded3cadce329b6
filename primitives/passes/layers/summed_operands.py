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
        params = reader.params
        match reader.op:
            case "dot_general":
                contracted = params["dimension_numbers"][0]
                return all(axis in axes for v, axes in zip(reader.inputs, contracted) if v is value)
            case "conv_general_dilated":
                ordinary = params["feature_group_count"] == 1 and reader.inputs[1] is not value
                return ordinary and axis == params["dimension_numbers"].lhs_spec[1]
            case "transpose":
                return is_summed(reader.output, list(params["permutation"]).index(axis))
            case op if op in VIEWS and reader.output.shape[-1:] == value.shape[-1:]:
                return axis == value.ndim - 1 and is_summed(reader.output, reader.output.ndim - 1)
        return False

    for node in graph.walk():
        if node.op in ("fused.softmax", "fused.gelu"):
            node.params = {"summed": is_summed(node.output, node.output.ndim - 1)}
