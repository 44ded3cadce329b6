"""A signature as a program for TFLite's ops."""

from jax2tf._base.errors import ConversionError
from jax2tf.primitives.ir import profiles, sweep
from jax2tf.primitives.passes.lite.sum_of_squares import hide_normalization
from jax2tf.primitives.program import Program, Weight

from ...capture.traced_signature import TracedSignature

_MAX_BYTES = 2**31  # of a FlatBuffer


def lite_program(function: TracedSignature) -> Program:
    """The signature's JAX program for TFLite, with all of its weights frozen."""
    parameters = function.traced.parameters
    frozen = {i: Weight(p.name, p.value, p.key) for i, p in enumerate(parameters)}
    with function.dtypes():
        program = Program(function.traced.jaxpr, profiles.LITE, frozen=frozen)
        sweep(program.graph, [hide_normalization])
    if (size := sum(weight.value.nbytes for weight in program.weights)) >= _MAX_BYTES:
        raise ConversionError(
            f"the weights take {size / 2**30:.1f} GiB, but TFLite's converter holds 2 GiB."
        )
    return program
