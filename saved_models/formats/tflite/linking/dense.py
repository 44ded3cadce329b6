"""RELU(BATCH_MATMUL(x, w) + bias) -> FULLY_CONNECTED(x, w, bias), where w is a weight."""

import itertools
import math

from ..tables import ABSENT, Op, Tensor
from .editor import Editor, Subgraph

_ACTIVATIONS = ("RELU", "RELU6", "RELU_N1_TO_1")
_KEEPING_RANK = 5  # the first version of FULLY_CONNECTED that can


def to_dense_layer(edit: Editor, graph: Subgraph, product: Op) -> None:
    """`product` reads a matrix with a row for each output."""
    x, matrix = product.inputs
    is_stack = len(graph.tensors[x].shape) != 2
    options = edit.schema.FullyConnectedOptionsT(keepNumDims=is_stack)
    version = _KEEPING_RANK if is_stack else 1
    layer = edit.new_operator(
        "FULLY_CONNECTED", [x, matrix, ABSENT], product.outputs, options, version
    )
    edit.replace(graph, product, [layer])

    last = layer
    if (reader := _only_reader(graph, last)) and edit.name(reader) == "RESHAPE":
        last = reader  # which the converter puts before a bias, if the shapes are fixed

    def absorb(reader: Op, activation: int) -> None:
        last.outputs, options.fusedActivationFunction = reader.outputs, activation
        edit.replace(graph, reader, [])

    reader, width = _only_reader(graph, last), graph.tensors[matrix].shape[0]
    if reader and edit.name(reader) == "ADD":
        (addend,) = set(reader.inputs) - set(last.outputs)
        bias = graph.tensors[addend]
        if edit.is_constant(graph, addend) and _is_row(bias, graph.tensors[last.outputs[0]], width):
            layer.inputs[2] = edit.add_tensor(graph, bias, shape=[width])
            absorb(reader, reader.builtinOptions.fusedActivationFunction)
    reader = _only_reader(graph, last)
    if reader and edit.name(reader) in _ACTIVATIONS and not options.fusedActivationFunction:
        absorb(reader, getattr(edit.schema.ActivationFunctionType, edit.name(reader)))


def _only_reader(graph: Subgraph, op: Op) -> Op | None:
    (result,) = op.outputs
    readers = [other for other in graph.operators for tensor in other.inputs if tensor == result]
    return readers[0] if len(readers) == 1 and result not in graph.outputs else None


def _is_row(bias: Tensor, result: Tensor, width: int) -> bool:
    """Whether adding `bias` to `result` adds the same `width` values to each run of that many."""
    sizes = result.shape if result.shapeSignature is None else list(result.shapeSignature)
    own = list(itertools.dropwhile(lambda size: size == 1, bias.shape))
    is_last = own == sizes[len(sizes) - len(own) :]
    return is_last and math.prod(own) == width and len(bias.shape) <= len(sizes)
