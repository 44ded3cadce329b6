"""Derivatives of a repeatable function, from TensorFlow's gradients: right, or an error."""

from collections.abc import Hashable, Iterator, Sequence

import jax
import tensorflow as tf

from jax2tf._base.dtypes import is_differentiable
from jax2tf._base.errors import ConversionError
from jax2tf._base.graphs.effects import PYTHON_CALLS
from jax2tf._base.graphs.walk import LOOPS, bodies
from jax2tf._base.types import PyTree, Tensors
from jax2tf._compat.tensorflow.graphs import (
    gradient_function,
    has_custom_gradient,
    has_own_gradient,
    recording,
    set_gradient,
)

from ..tracing.function import TfFunction, derived
from ..types import Outputs

# Ops whose result does not move with their input, so that a zero derivative is the true one.
_SHAPE_ONLY = frozenset({"ZerosLike", "OnesLike"})
_FLAT = _SHAPE_ONLY | {"StopGradient", "Floor", "Ceil", "Round", "Rint", "FloorDiv", "TruncateDiv"}
# These give None for inputs that only repeat others, or that steer a straight-through estimate.
_LEAVES_OUT_ON_PURPOSE = ("FusedBatchNormGrad", "IdentityN", "QuantizeAndDequantize")

_NONLINEAR = frozenset(
    """
    Abs Acos Acosh ArgMax ArgMin Asin Asinh Atan Atan2 Atanh Ceil ClipByValue ComplexAbs Cos Cosh
    Elu Equal Erf EuclideanNorm Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Inv L2Loss
    LeakyRelu Less LessEqual Log Log1p LogSoftmax Max Maximum Min Minimum NotEqual Pow Prod
    Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softmax Softplus Softsign
    Sqrt Square SquaredDifference StopGradient Tan Tanh TopKV2
    """.split()  # noqa: SIM905
)
_QUOTIENTS = frozenset({"Div", "DivNoNan", "RealDiv"})
_PRODUCTS = frozenset({"Mul", "MulNoNan", "MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"})


class NoDerivativeError(ConversionError, LookupError):
    """TensorFlow has no gradient for some op. It raises LookupError for that itself."""

    def __init__(self, what: str) -> None:
        advice = "Give it one with tf.custom_gradient, or put tf.stop_gradient on its result."
        if what.startswith("XlaCallModule"):
            advice = "If jax2tf.save wrote the model, save it with trainable=True."
        super().__init__(f"call_tf: TensorFlow has no derivative for {what}. {advice}")


@derived
def vjp(function: TfFunction, wrt: tuple[int, ...], outputs: Outputs) -> TfFunction:
    """`(*args, *cotangents of outputs) -> cotangents of the arguments wrt`, as JAX defines them."""
    count = len(function.in_avals)

    def build(*operands: tf.Tensor) -> Tensors:
        sources, targets = _forward(function, operands[:count], wrt, outputs)
        # TensorFlow's cotangents are the complex conjugates of JAX's.
        grads = _gradients(targets, sources, list(map(tf.math.conj, operands[count:])))
        return list(map(tf.math.conj, grads))

    cotangents = [jax.ShapeDtypeStruct(shape, function.out_dtypes[i]) for i, shape in outputs]
    shapes = [function.in_avals[i].shape for i in wrt]
    return function.variant(build, [*function.in_avals, *cotangents], shapes, repeatable=True)


@derived
def jvp(function: TfFunction, wrt: tuple[int, ...], outputs: Outputs) -> TfFunction:
    """`(*args, *tangents of the arguments wrt) -> tangents of outputs`: the vjp, transposed."""
    count = len(function.in_avals)

    def build(*operands: tf.Tensor) -> Tensors:
        sources, targets = _forward(function, operands[:count], wrt, outputs)
        cotangents = [tf.identity(tf.zeros_like(target)) for target in targets]
        grads = _gradients(targets, sources, cotangents)
        _require_linear(cotangents)
        try:
            return _gradients(grads, cotangents, operands[count:])
        except NoDerivativeError:
            if any(target.dtype.is_complex for target in targets):
                raise
        function.derived[_by_rows, wrt, outputs] = True
        return _by_rows(vjp(function, wrt, outputs), operands[:count], operands[count:], targets)

    avals = [*function.in_avals, *(function.in_avals[i] for i in wrt)]
    return function.variant(build, avals, [shape for _, shape in outputs], repeatable=True)


def goes_by_rows(function: TfFunction, wrt: tuple[int, ...], outputs: Outputs) -> bool:
    """Whether TensorFlow can't transpose the vjp, so that `jvp` takes one for each output value."""
    try:
        jvp(function, wrt, outputs).concrete  # noqa: B018
    except ConversionError:  # reverse mode may still work, and forward mode raises this again
        return False
    return (_by_rows, wrt, outputs) in function.derived


def _by_rows(
    backward: TfFunction, args: Sequence[tf.Tensor], tangents: Sequence[tf.Tensor], targets: Tensors
) -> Tensors:
    """Each value of a jvp is a row of the Jacobian, which is a vjp, times the tangents."""

    def tangent_of(target: tf.Tensor) -> tf.Tensor:
        def entry(index: tf.Tensor) -> tf.Tensor:
            unit = tf.reshape(tf.one_hot(index, size, dtype=target.dtype), tf.shape(target))
            given = [unit if other is target else tf.zeros_like(other) for other in targets]
            row = backward.emit(*args, *given)
            products = [tf.math.real(tf.reduce_sum(r * t)) for r, t in zip(row, tangents)]
            return tf.add_n([tf.cast(product, target.dtype) for product in products])

        size = target.shape.num_elements() or tf.size(target)
        entries = tf.map_fn(entry, tf.range(size), fn_output_signature=target.dtype)
        return tf.reshape(entries, tf.shape(target))

    return list(map(tangent_of, targets))


def _forward(
    function: TfFunction,
    args: Sequence[tf.Tensor],
    wrt: Sequence[int],
    outputs: Outputs,
) -> tuple[Tensors, Tensors]:
    args = list(map(tf.identity, args))  # one tensor may be given for two arguments
    results = function.build(*args)
    targets = [tf.identity(tf.cast(results[i], function.out_dtypes[i])) for i, _ in outputs]
    return [args[i] for i in wrt], targets


def _gradients(targets: Tensors, sources: Tensors, cotangents: Sequence[tf.Tensor]) -> Tensors:
    for op, moving in _path(sources, targets):
        if not has_custom_gradient(op):
            _require_gradient(op, moving)
    try:
        with recording():  # some gradient functions use a tape of their own
            grads = tf.gradients(targets, sources, list(cotangents))
    except NoDerivativeError:
        raise
    except LookupError as error:
        raise NoDerivativeError(f"this function ({error})") from error
    results = []
    for source, grad in zip(sources, grads):
        grad = tf.zeros_like(source) if grad is None else tf.convert_to_tensor(grad)
        known = grad.shape.is_fully_defined()
        results.append(tf.identity(grad) if known else tf.reshape(grad, tf.shape(source)))
    return results


def _require_gradient(op: tf.Operation, moving: Sequence[bool]) -> None:
    """TensorFlow leaves some inputs out of a gradient, such as a and b of `betainc(a, b, x)`."""
    gradient = gradient_function(op)
    if gradient is None:
        raise NoDerivativeError(f"{op.type} (the op '{op.name}')")
    if bodies(op) or op.type.startswith(_LEAVES_OUT_ON_PURPOSE):
        return

    def checked(op: tf.Operation, *cotangents: tf.Tensor | None) -> PyTree[tf.Tensor | None]:
        grads = gradient(op, *cotangents)
        for index, grad in enumerate(grads if isinstance(grads, list | tuple) else [grads]):
            if grad is None and moving[index] and is_differentiable(op.inputs[index].dtype):
                raise NoDerivativeError(f"input {index} of {op.type} (the op '{op.name}')")
        return grads

    set_gradient(op, checked)


def _require_linear(cotangents: Tensors) -> None:
    """Only a gradient that is linear in the cotangent has a transpose."""
    for op, moving in _downstream(cotangents, _SHAPE_ONLY):
        if (
            op.type in _NONLINEAR
            or (op.type in PYTHON_CALLS and not has_own_gradient(op))
            or (op.type in _QUOTIENTS and moving[1])
            or (op.type in _PRODUCTS and sum(moving) > 1)
        ):
            raise ConversionError(
                f"call_tf: forward mode needs a linear gradient, but a custom gradient applies "
                f"{op.type} to its cotangent. Use jax.grad, jax.vjp or jax.jacrev."
            )


def _reach(sources: Sequence[tf.Tensor], stops: frozenset[str]) -> dict[Hashable, tf.Tensor]:
    """The tensors whose values follow the sources continuously, be it through text."""
    reached, pending = {}, list(sources)
    while pending:
        tensor = pending.pop()
        carries = is_differentiable(tensor.dtype) or tensor.dtype in (tf.variant, tf.string)
        if carries and tensor.ref() not in reached:
            reached[tensor.ref()] = tensor
            pending += [t for op in tensor.consumers() if op.type not in stops for t in op.outputs]
    return reached


def _body_sources(
    op: tf.Operation, reached: dict[Hashable, tf.Tensor], stops: frozenset[str]
) -> Iterator[tuple[tf.Graph, Tensors]]:
    """Each body of a control-flow op, with those of its inputs that are reached."""
    inner = bodies(op)[1:] if op.type in LOOPS else bodies(op)  # nothing flows out of a condition
    for body, operands in inner:
        positions = {i for i, tensor in enumerate(operands) if tensor.ref() in reached}
        while op.type in LOOPS:
            inside = _reach([body.inputs[i] for i in positions], stops)
            carried = {i for i, tensor in enumerate(body.outputs) if tensor.ref() in inside}
            if carried <= positions:
                break
            positions |= carried
        yield body, [body.inputs[i] for i in positions]


def _downstream(
    sources: Tensors, stops: frozenset[str]
) -> Iterator[tuple[tf.Operation, list[bool]]]:
    reached = _reach(sources, stops)
    for op in {op for tensor in reached.values() for op in tensor.consumers()}:
        yield op, [tensor.ref() in reached for tensor in op.inputs]
        for _, inputs in _body_sources(op, reached, stops):
            yield from _downstream(inputs, stops)


def _path(
    sources: Tensors, targets: Sequence[tf.Tensor]
) -> Iterator[tuple[tf.Operation, list[bool]]]:
    """The ops that a gradient has to cross. TensorFlow takes some that it can't for constants."""
    reached = _reach(sources, _FLAT)
    seen = {source.op for source in sources}
    pending = list(targets)
    while pending:
        tensor = pending.pop()
        op = tensor.op
        if tensor.ref() not in reached or op in seen:
            continue
        seen.add(op)
        if op.type == "PreventGradient":  # it has its own error, which says more
            continue
        yield op, [tensor.ref() in reached for tensor in op.inputs]
        for body, inputs in _body_sources(op, reached, _FLAT):
            wanted = [inner for inner, outer in zip(body.outputs, op.outputs) if outer.consumers()]
            yield from _path(inputs, body.outputs if op.type in LOOPS else wanted)
        # A custom gradient leaps from its results, which are the outputs in use, to its arguments.
        leaps = has_custom_gradient(op)
        pending += [t for i, t in enumerate(op.inputs) if not (leaps and op.outputs[i].consumers())]
