"""Whether requests may share a batch, and padding a batch to one of a few sizes."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from jax2tf._base.types import Tensors
from jax2tf._compat.jax.exports import explicit_constraints
from jax2tf._compat.jax.jaxprs import dimension_variables

from ...capture.clients.composites import holds_composite
from ...capture.traced_signature import TracedSignature
from ..examples import batched_inputs, row_count
from .facts import SHARED, Fact, Mixed, Rows, first_mixed, unless_mixed
from .in_jax import program as jax_program
from .in_tf import graph as tf_graph


def batch_size(function: TracedSignature) -> Any:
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


def unfit_for_batches(function: TracedSignature) -> str | None:
    """Why requests cannot be joined or padded, even if their rows are independent."""
    if holds_composite((function.arguments, function.results)):
        return "the components of a ragged or sparse tensor have no rows to join"
    batch = batch_size(function)
    if batch is None or not batched_inputs(function):
        return "it has no batch size that leads its inputs and all of its outputs"
    if function.is_stateful:
        return "it changes its state on each call"
    if function.preprocess:
        is_led = all(
            row_count(function, request) is not None for request in function.examples or ()
        )
    else:
        shapes = dict(zip(function.inputs, (aval.shape for aval in function.avals)))
        is_led = all(shapes[name][0] == batch for name in batched_inputs(function))
    return None if is_led else "its inputs have different leading sizes"


def mixing_in_program(function: TracedSignature, *, up_to_copies: bool = False) -> str | None:
    """Why requests may not be joined or padded, or None if it is proved that they may.

    The proof is that row `i` of each output depends only on row `i` of the batched inputs, the
    other inputs and the weights: not on other rows, on `i`, or on the number of rows.

    With `up_to_copies` it is only that added copies of a row change nothing. That allows padding,
    though not joining or splitting, where the rows meet in `any`, `all`, `max` or `min` alone, as
    they do in the loop that a solver shares between them.
    """
    if reason := unfit_for_batches(function):
        return reason
    batch, batched, traced = batch_size(function), batched_inputs(function), function.traced
    if traced.tf_state and traced.tf_state.random:
        return "call_tf draws new random numbers on each call"
    for text, difference, is_equality in explicit_constraints(batch.scope):
        only_rules_out_empty = not is_equality and difference - batch in (0, -1)
        if str(batch) in re.findall(r"\w+", text) and not only_rules_out_empty:
            return f"the constraint '{text}' limits the size of a batch"

    facts: list[Fact] = [Rows(0) if name in batched else SHARED for name in function.inputs]
    if function.preprocess:
        facts = tf_graph.follow(function.preprocess.graph, facts, "preprocess")
    if mixed := first_mixed(facts):
        return mixed.explain()
    if facts != [Rows(0) if aval.shape[:1] == (batch,) else SHARED for aval in function.avals]:
        return "the arguments of fn that are led by the batch size are not those that hold the rows"

    tf_variables = len(traced.jaxpr.in_avals) - len(traced.parameters) - len(facts)
    facts = [*[SHARED] * len(traced.parameters), *facts, *[SHARED] * tf_variables]
    with function.dtypes():
        jaxpr = function.standalone.opened
        results = jax_program.follow(jaxpr, facts, batch, up_to_copies=up_to_copies)
    # The shapes show that the batch leads each of them.
    facts = [unless_mixed(fact, Rows(0)) for fact in traced.split(results)[0]]
    if function.postprocess:
        facts = tf_graph.follow(function.postprocess.graph, facts, "postprocess")
    for name, fact in zip(function.outputs, facts, strict=True):
        if isinstance(fact, Mixed):
            return fact.explain()
        if fact != Rows(0):
            return f"output '{name}' does not have one row for each row of the inputs"
    return None


def suits_server_batching(function: TracedSignature) -> bool:
    """TF Serving joins requests along the first axis of every input, and only if the rest agree."""
    if function.standalone.checks:  # it would fail all of a batch's requests for one of them
        return False
    shapes = [spec.shape for spec in function.inputs.values()]
    return batched_inputs(function) == list(function.inputs) and all(
        shape[1:].is_fully_defined() for shape in shapes
    )


def padded(
    run: Callable[[Tensors], Tensors], function: TracedSignature, buckets: Sequence[int]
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
        filled = list(operands)
        for index in batched:
            # The slice takes all rows. Its gradient is a tensor, where a gather's is IndexedSlices.
            filled[index] = tf.gather(operands[index][:rows], indices)
        return [result[:rows] for result in run(filled)]

    return run_padded
