"""Visiting the nodes of a graph and of its functions.

`walk` takes a graph that was traced or loaded. `all_nodes` and `reachable_nodes` take a GraphDef,
which is how a SavedModel stores one.
"""

from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf

from ..._compat.tensorflow.graphs import function_graph

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")


def walk(graph: tf.Graph, *, calls: bool = True) -> Iterator[tf.Operation]:
    """Every op, with those inside loops and branches and, if `calls`, inside called functions."""
    for op in graph.get_operations():
        yield op
        if calls or op.type not in CALLS:
            for body, _ in bodies(op):
                yield from walk(body, calls=calls)


def bodies(op: tf.Operation) -> list[tuple[tf.Graph, Sequence[tf.Tensor]]]:
    """The graphs that a call, a loop or a branch runs, each with its operands."""
    if op.type in CALLS:
        functions, operands = [op.get_attr("f")], op.inputs
    elif op.type in LOOPS:
        functions, operands = [op.get_attr("cond"), op.get_attr("body")], op.inputs
    elif op.type in ("If", "StatelessIf"):
        functions = [op.get_attr("else_branch"), op.get_attr("then_branch")]
        operands = op.inputs[1:]
    elif op.type in BRANCHES:
        functions, operands = op.get_attr("branches"), op.inputs[1:]
    else:
        return []
    return [(function_graph(op, function.name), operands) for function in functions]


def origin(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor that this one merely passes on."""
    while tensor.op.type == "Identity" or (tensor.op.type in LOOPS and tensor.dtype == tf.resource):
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor


def has_users(op: tf.Operation) -> bool:
    return any(tensor.consumers() for tensor in op.outputs)


def all_nodes(graph_def: tf.compat.v1.GraphDef) -> Iterator[tf.compat.v1.NodeDef]:
    """Every node, even those of a function that nothing calls."""
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def reachable_nodes(
    graph_def: tf.compat.v1.GraphDef,
    also_called: Iterable[str] = (),
    never_called: Iterable[str] = (),
) -> Iterator[tf.compat.v1.NodeDef]:
    """The nodes that a server, or a call of those functions, can run. A saved gradient's can't."""
    unvisited = {function.signature.name: function for function in graph_def.library.function}
    for name in never_called:
        del unvisited[name]
    called = [unvisited[name] for name in also_called if name in unvisited]
    pending = [*graph_def.node, *(node for function in called for node in function.node_def)]
    while pending:
        yield (node := pending.pop())
        for name in callees(node):
            if name in unvisited:
                pending += unvisited.pop(name).node_def


def callees(node: tf.compat.v1.NodeDef) -> list[str]:
    """The names under which the node may call a function: its own op's, and its attributes'."""
    attributes = node.attr.values()
    return [node.op, *(f.name for value in attributes for f in (value.func, *value.list.func))]
