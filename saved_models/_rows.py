"""Whether requests may share a batch, and padding a batch to one of a few sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from jax2tf._compat.high_level import expanded
from jax2tf._compat.jaxprs import dimension_variables, source_line
from jax2tf._errors import VerificationError
from jax2tf.primitives._graph import Node, from_jaxpr
from jax2tf.saved_models._compare import Arrays, Case, differing
from jax2tf.saved_models._examples import batched_inputs, is_accepted, row_count
from jax2tf.saved_models._function import Function
from jax2tf.saved_models._trace import needed_for

type Tensors = list[tf.Tensor]

_ALONG_AXES = ("reduce_", "argm", "cum", "sort", "rev", "psum", "pmax", "pmin")


def batch_size(function: Function) -> Any:
    """The dimension variable that leads the JAX arguments and results, if it does nothing else."""
    outputs = function.traced.split(function.traced.jaxpr.out_avals)[0]
    shapes = [aval.shape for aval in (*function.avals, *outputs)]
    batch = next((s[0] for s in shapes if s and jax.export.is_symbolic_dim(s[0])), None)
    if dimension_variables(batch) != {str(batch)}:
        return None
    for shape in shapes:
        others = shape[1:] if shape and shape[0] == batch else shape
        if any(str(batch) in dimension_variables(dim) for dim in others):
            return None
    return batch if all(aval.shape and aval.shape[0] == batch for aval in outputs) else None


def mixing_in_program(function: Function) -> str | None:
    """Why rows depend on each other, if the program itself shows that they do."""
    batch = batch_size(function)
    if batch is None or not batched_inputs(function):
        return "it has no batch size that leads its inputs and all of its outputs"
    if function.is_stateful:
        return "it changes its state on each call"
    graph = from_jaxpr(expanded(function.traced.jaxpr))
    live = needed_for(graph, graph.outputs)
    for outer in graph.nodes:
        if live.isdisjoint(outer.outputs):
            continue
        for node in (outer, *(inner for body in outer.bodies for inner in body.walk())):
            # `jax.vmap` of a loop asks whether any row has yet to finish.
            if node.op == "reduce_or" and node is not outer and outer.op == "while":
                continue
            if any(str(batch) in dimension_variables(dim) for dim in _combined_sizes(node)):
                return (
                    f"{node.op} at {source_line(*node.site.equations)} combines the rows of a batch"
                )
    return None


def _combined_sizes(node: Node) -> list[Any]:
    """The sizes of the axes along which the node's results depend on several elements."""
    params = node.params
    if node.op == "dot_general":
        axes = params["dimension_numbers"][0][0]
    elif node.op.startswith(_ALONG_AXES):
        axes = [*params.get("axes", ()), *params.get("dimensions", ())]
        axes += [params[name] for name in ("axis", "dimension") if name in params]
    else:
        return []
    return [node.inputs[0].shape[axis] for axis in axes if isinstance(axis, int | np.integer)]


def mixing_in_answers(
    function: Function, cases: Sequence[Case], predict: Callable[[str, Arrays], Arrays]
) -> str | None:
    """Why rows depend on each other, if one gets another answer when it is sent alone."""
    batched = batched_inputs(function)
    varied = [
        case
        for case in cases
        if (row_count(function, case.inputs) or 0) > 1
        and any(np.any(case.inputs[name] != case.inputs[name][:1]) for name in batched)
    ]
    if not varied:
        return "that is unknown, since no example has two different rows"
    case = varied[-1]
    rows = len(case.inputs[batched[0]])
    if any(array.shape[:1] != (rows,) for array in case.expected.values()):
        return "its examples do not give one row of each output for each row of the inputs"
    for index in sorted({0, 1, rows - 1}):
        row = slice(index, index + 1)
        inputs = {name: x[row] if name in batched else x for name, x in case.inputs.items()}
        if not is_accepted(function, inputs):
            return "it does not take a batch of one row"
        expected = {name: array[row] for name, array in case.expected.items()}
        slack = {name: x[row] if x.ndim else x for name, x in case.slack.items()}
        alone = Case(case.signature, inputs, expected, case.tolerance, slack)
        try:
            if not differing(alone, predict(case.signature, inputs)):
                continue
        except VerificationError:  # another shape
            pass
        return f"row {index} of an example gets another answer when it is sent alone"
    return None


def suits_server_batching(function: Function) -> bool:
    """TF Serving joins requests along the first axis of every input, and only if the rest agree."""
    shapes = [spec.shape for spec in function.inputs.values()]
    return batched_inputs(function) == list(function.inputs) and all(
        shape[1:].is_fully_defined() for shape in shapes
    )


def padded(
    run: Callable[[Tensors], Tensors], function: Function, buckets: Sequence[int]
) -> Callable[[Tensors], Tensors]:
    """`run` on a batch that is filled up to the next bucket, or multiple of the largest one."""
    batch = batch_size(function)
    batched = [i for i, aval in enumerate(function.avals) if aval.shape and aval.shape[0] == batch]

    def run_padded(operands: Tensors) -> Tensors:
        rows = tf.shape(operands[batched[0]])[0]
        sizes = np.array([0, *buckets], np.int32)
        multiple = (rows + buckets[-1] - 1) // buckets[-1] * buckets[-1]
        size = tf.reduce_min(tf.where(sizes >= rows, sizes, multiple))
        # Copies of a real row, since zeros may be outside the function's domain.
        indices = tf.minimum(tf.range(size), rows - 1)
        filled = [tf.gather(x, indices) if i in batched else x for i, x in enumerate(operands)]
        return [result[:rows] for result in run(filled)]

    return run_padded
