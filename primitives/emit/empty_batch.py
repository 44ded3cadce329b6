"""Running a program with convolutions on one row of zeros, in place of an empty batch.

oneDNN's convolutions give an empty result the shape of their input. A guard around each of them
would keep its bias and activation from fusing, so where the program's results are empty anyway, one
guard around the whole program does the job.
"""

from collections.abc import Callable, Iterable

import tensorflow as tf

from jax2tf._base.dtypes import physical_shape
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import Tensors
from jax2tf._compat.jax.jaxprs import dimension_terms, dimension_variables

from ..ir import Dim, Graph, Node
from .tensors import extend_to

# These could notice the made-up row: by failing, by never ending, or by showing it to the user.
_OBSERVERS = ("while", "call_tf", "pure_callback")


def run_guarded(
    run: Callable[[Sizes, Tensors], Tensors], graph: Graph, sizes: Sizes, args: Tensors
) -> Tensors:
    """Calls `run` with the sizes and the arguments of `graph`, extended where they are empty."""
    raised = _raised_sizes(graph, sizes)
    if raised is sizes:
        return run(sizes, args)
    args = [
        extend_to(x, raised.shape(physical_shape(value.aval)))
        if _variables(value.shape) & raised.positive
        else x
        for x, value in zip(args, graph.inputs, strict=True)
    ]
    return [
        _cut(x, sizes.shape(physical_shape(value.aval)))
        for x, value in zip(run(raised, args), graph.outputs, strict=True)
    ]


def _cut(x: tf.Tensor, shape: list[int] | tf.Tensor) -> tf.Tensor:
    result = tf.slice(x, [0] * x.shape.rank, shape)
    result.set_shape(x.shape)
    return result


def _raised_sizes(graph: Graph, sizes: Sizes) -> Sizes:
    """`sizes`, with at least 1 for each variable that the guard applies to."""
    nodes = list(graph.walk())
    if any(node.has_effects or node.op in _OBSERVERS for node in nodes):
        return sizes
    convolutions = [node for node in nodes if node.op == "conv_general_dilated"]
    convolved = _variables(dim for node in convolutions for dim in node.output.shape)
    # JAX's formula for the length of a dilated axis does not hold for an empty one.
    convolved -= _variables(dim for node in convolutions for dim in _dilated_sizes(node))
    raised = {
        name: tf.maximum(sizes.variables[name], 1)
        for name in sorted(convolved)
        if tf.is_tensor(sizes.variables.get(name))
        and all(any(_vanishes(dim, name) for dim in value.shape) for value in graph.outputs)
    }
    return Sizes(sizes.variables | raised, positive=frozenset(raised)) if raised else sizes


def _variables(dims: Iterable[Dim]) -> set[str]:
    return set().union(*map(dimension_variables, dims))


def _dilated_sizes(convolution: Node) -> list[Dim]:
    params, image = convolution.params, convolution.inputs[0]
    spatial = zip(params["dimension_numbers"].lhs_spec[2:], params["lhs_dilation"])
    return [image.shape[axis] for axis, dilation in spatial if dilation > 1]


def _vanishes(dim: Dim, name: str) -> bool:
    """Whether the size is 0 whenever the variable is."""
    variables = dimension_variables(dim)
    if variables == {name}:
        return Sizes({name: 0}).size(dim) == 0
    return name in variables and all(name in factors for _, factors in dimension_terms(dim))
