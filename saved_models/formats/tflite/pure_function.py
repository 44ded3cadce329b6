"""A signature as the converter gets it: a function that takes its large weights and its state."""

from collections.abc import Collection, Hashable, Mapping

import jax
import tensorflow as tf

from jax2tf._base.dtypes import tensor_spec, to_tf
from jax2tf._base.sizes import Sizes
from jax2tf._compat.jax.jaxprs import dimension_terms
from jax2tf.primitives.ir import Dim
from jax2tf.primitives.program import Program, Weight

from ...capture.traced_signature import TracedSignature
from ..size_check import CHECK_NAME, failing_index
from .converter import Concrete
from .linking.link import Ports
from .linking.variables import Variable
from .program import is_large
from .state import as_real


def pure_function(
    function: TracedSignature,
    program: Program,
    unfrozen: Collection[Hashable],
    state: Mapping[Hashable, Variable],
) -> tuple[Concrete, Ports]:
    """The function, and what its inputs and outputs are besides those of the signature."""
    traced, ports = function.traced, Ports(convolved=_convolved_axes(function, program))
    prefix = "hidden_"
    while any(name.lower().startswith(prefix) for name in (*function.inputs, *function.outputs)):
        prefix += "_"
    weights = [
        Weight(p.name, as_real(p.value), p.key) for p in traced.parameters if p.key in unfrozen
    ]
    by_name = {f"{prefix}{i}": weight for i, weight in enumerate([*program.weights, *weights])}
    specs = list(map(tf.TensorSpec.from_spec, map(tensor_spec, function.avals), function.inputs))
    for name, weight in by_name.items():
        if weight.key in state:
            ports.reads[name] = state[weight.key]
            shape = state[weight.key].initial.shape
            specs.append(tf.TensorSpec(shape, to_tf(weight.value.dtype), name))
        elif is_large(weight.value):
            ports.weights[name] = weight
            specs.append(tf.TensorSpec(weight.value.shape, to_tf(weight.value.dtype), name))

    def serve(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        given = dict(zip((spec.name for spec in specs), tensors))
        inputs = [given[name] for name in function.inputs]
        stored = [_as_tensor(weight, given.get(name)) for name, weight in by_name.items()]
        hidden = {}
        if (index := failing_index(function, inputs)) is not None:
            ports.checks.append(f"{prefix}check")
            hidden[f"{prefix}check"] = tf.gather([0, 1], index, name=CHECK_NAME)
        folded = len(program.weights)
        sizes = Sizes.solve(function.avals, inputs)
        results = program.emit([*stored[folded:], *inputs], sizes, stored[:folded])
        outputs, new_values, _ = traced.split(results)
        for number, (parameter, value) in enumerate(zip(traced.written, new_values)):
            if variable := state.get(parameter.key):
                ports.writes[f"{prefix}new_{number}"] = variable
                hidden[f"{prefix}new_{number}"] = tf.reshape(value, variable.initial.shape)
        return function.answer(outputs) | hidden

    with function.dtypes():
        return tf.function(serve, autograph=False).get_concrete_function(*specs), ports


def _convolved_axes(function: TracedSignature, program: Program) -> dict[str, list[int]]:
    """The axes of each input that leave the image of a convolution empty, if they are empty."""
    windows = ("conv_general_dilated", "reduce_window_sum")
    images = [node.inputs[0] for node in program.graph.walk() if node.op in windows]
    sizes = {size for x in images for size in x.shape if jax.export.is_symbolic_dim(size)}

    def is_factor(size: Dim) -> bool:
        terms = (dimension_terms(product) for product in sizes)
        return any(all(str(size) in factors for _, factors in own) for own in terms)

    return {
        name: [axis for axis, size in enumerate(aval.shape) if is_factor(size)]
        for name, aval in zip(function.inputs, function.avals)
    }


def _as_tensor(weight: Weight, given: tf.Tensor | None) -> tf.Tensor:
    if given is None:
        return tf.constant(weight.value)
    return given if weight.value.ndim else tf.reshape(given, [])
