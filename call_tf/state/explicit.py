"""Forms of a function in which its variables and its randomness are arguments."""

import jax
import tensorflow as tf

from jax2tf._base.errors import ConversionError
from jax2tf._base.graphs.effects import CHECKS, PYTHON_CALLS, Kind, kind
from jax2tf._base.graphs.walk import has_users, walk
from jax2tf._base.types import Tensors
from jax2tf._base.variables import SEED, draw_seed, from_operand, operand_type, to_operand
from jax2tf._compat.tensorflow.graphs import copy_op

from ..tracing.function import TfFunction, derived
from ..tracing.replay import replay
from . import recording
from .tickets import TICKET


@derived
def explicit(function: TfFunction) -> TfFunction:
    """`(*args, *variables, seed) -> (*results, *written variables)`; the seed only if random."""
    variables, count = function.variables, len(function.in_avals)
    written = set(map(id, function.written))

    def build(*operands: tf.Tensor) -> Tensors:
        values = [from_operand(t, v.dtype) for v, t in zip(variables, operands[count:])]
        seed = operands[-1] if function.is_random else None
        results, final = replay(function.concrete, operands[:count], variables, values, seed)
        return [*results, *(to_operand(t) for v, t in zip(variables, final) if id(v) in written)]

    avals = [*function.in_avals, *map(operand_type, variables)]
    if function.is_random:
        avals.append(SEED)
    return function.variant(build, avals, extends=function)


def frozen(function: TfFunction) -> TfFunction:
    """A function that only reads its variables, with their present values as constants."""
    values = [variable.numpy() for variable in function.variables]

    def build(*args: tf.Tensor) -> Tensors:
        constants = list(map(tf.constant, values))
        return replay(function.concrete, args, function.variables, constants)[0]

    return function.variant(build, function.in_avals, extends=function)


def read_only(function: TfFunction) -> list[tf.Variable]:
    written = set(map(id, function.written))
    return [variable for variable in function.variables if id(variable) not in written]


@derived
def reader(function: TfFunction) -> TfFunction:
    """`() -> read-only variables`."""
    build = lambda: [_exact(variable.read_value()) for variable in read_only(function)]
    return function.variant(build, [])


@derived
def recorded(function: TfFunction) -> TfFunction:
    """`(*args) -> (*results, *written variables as they were, seed, ticket)`, with its effects.

    There is a ticket only if some op's results have to be kept.
    """
    keeps = bool(_kept_ops(function))

    def build(*args: tf.Tensor) -> Tensors:
        before = [_exact(variable.read_value()) for variable in function.written]
        # After tf.random.set_seed, the first draw of every traced function is the same.
        with tf.init_scope():
            salt = draw_seed().numpy()
        seed = draw_seed() + salt
        tickets = [recording.draw_ticket()] if keeps else []

        def intercept(op: tf.Operation, inputs: Tensors, seed: tf.Tensor) -> Tensors:
            if _is_kept(function, op):
                return recording.record(op, inputs, seed, *tickets)
            return copy_op(op, inputs).outputs

        results = replay(function.concrete, args, (), (), seed, intercept)[0]
        return [*results, *before, seed, *tickets]

    return function.variant(build, function.in_avals, extends=function, uses_tickets=keeps)


@derived
def repeated(function: TfFunction) -> TfFunction:
    """`(*args, *read-only variables, *what `recorded` adds) -> results`, without any effect."""
    variables, count = [*read_only(function), *function.written], len(function.in_avals)
    seeded, keeps = not function.summary.only_reads, bool(_kept_ops(function))

    def build(*operands: tf.Tensor) -> Tensors:
        values = [_from_exact(t, v.dtype) for v, t in zip(variables, operands[count:])]
        seed = operands[count + len(variables)] if seeded else None

        def intercept(op: tf.Operation, inputs: Tensors, seed: tf.Tensor) -> Tensors:
            if _is_kept(function, op):
                return recording.recall(op, inputs, seed, operands[-1])
            if not has_users(op):
                return []
            return inputs if op.type in CHECKS else copy_op(op, inputs).outputs

        return replay(function.concrete, operands[:count], variables, values, seed, intercept)[0]

    avals = [*function.in_avals, *map(_exact_type, variables)]
    if seeded:
        avals.append(SEED)
    if keeps:
        avals.append(TICKET)
    return function.variant(build, avals, repeatable=True, extends=function, uses_tickets=keeps)


@derived
def silenced(function: TfFunction, *, may_rerun: bool) -> TfFunction:
    """The function without the ops that only have effects, for a pass that repeats it.

    An op such as Python code runs a second time only if the user said that it `may_rerun`.
    """
    for op in _kept_ops(function.origin):
        if any(tensor.dtype == tf.resource for tensor in op.inputs):
            remedy = "Run that op outside convert, and pass its result in."
        elif not may_rerun:
            remedy = "If it always gives the same one, pass has_side_effects=False to call_tf."
        else:
            continue
        what = "the Python code" if op.type in PYTHON_CALLS else op.type
        raise ConversionError(
            f"call_tf: the gradient of a converted function would run {what} again in "
            f"{function.name}, and may get another result. {remedy}"
        )

    def intercept(op: tf.Operation, inputs: Tensors, _: tf.Tensor) -> Tensors:
        return copy_op(op, inputs).outputs if has_users(op) else []

    build = lambda *args: replay(function.concrete, args, intercept=intercept)[0]
    return function.variant(build, function.in_avals, extends=function)


def _exact(value: tf.Tensor) -> tf.Tensor:
    """No gradient reaches these operands, so 64-bit floats too can travel as their words."""
    return to_operand(tf.bitcast(value, tf.int64) if value.dtype == tf.float64 else value)


def _from_exact(operand: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.bitcast(operand, dtype) if dtype == tf.float64 else from_operand(operand, dtype)


def _exact_type(variable: tf.Variable) -> jax.ShapeDtypeStruct:
    with tf.init_scope():
        value = _exact(variable.read_value())
    return jax.ShapeDtypeStruct(tuple(value.shape), value.dtype.as_numpy_dtype)


def _is_kept(function: TfFunction, op: tf.Operation) -> bool:
    """Whether the backward pass needs the op's results, and can't get them by running it again."""
    if not has_users(op) or any(t.dtype in (tf.resource, tf.variant) for t in op.outputs):
        return False
    if kind(op) is Kind.TABLE_READ:
        return function.summary.changes_resources
    return kind(op) is Kind.OPAQUE and op.type not in CHECKS


@derived
def _kept_ops(function: TfFunction) -> list[tf.Operation]:
    return [op for op in walk(function.concrete.graph) if _is_kept(function, op)]
