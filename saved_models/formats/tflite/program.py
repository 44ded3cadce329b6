"""Signatures as programs for TFLite's ops."""

import collections
from collections.abc import Collection, Hashable, Sequence

import numpy as np

from jax2tf.primitives.ir import profiles, sweep
from jax2tf.primitives.passes.lite.sum_of_squares import hide_normalization
from jax2tf.primitives.program import Program, Weight

from ...capture.traced_signature import TracedSignature
from .state import with_real_state

_LARGE_SIZE = 1024
_STORED_AS_THEY_ARE = ("float32", "float16", "bfloat16", "int32", "int16", "int8", "uint8")


def is_large(array: np.ndarray) -> bool:
    """Whether to keep a weight from the converter, which must see a bias to fuse it.

    It must also see the types that LiteRT packs or lacks, such as int4, to widen them.
    """
    is_vector = array.size in array.shape
    return array.size >= _LARGE_SIZE and not is_vector and array.dtype.name in _STORED_AS_THEY_ARE


def lite_program(function: TracedSignature, unfrozen: Collection[Hashable] = ()) -> Program:
    """The signature's JAX program, whose first arguments are the parameters with these keys."""
    frozen = {
        index: Weight(p.name, p.value, p.key)
        for index, p in enumerate(function.traced.parameters)
        if p.key not in unfrozen
    }
    with function.dtypes():
        program = Program(with_real_state(function.traced, unfrozen), profiles.LITE, frozen=frozen)
        sweep(program.graph, [hide_normalization])
    return program


def shared_programs(
    functions: Sequence[TracedSignature], state: Collection[Hashable]
) -> tuple[list[Program], set[Hashable]]:
    """The programs, and the keys of the parameters that they leave unfrozen.

    Those are the state, and the weights that two signatures would each fold in their own way.
    """
    programs = [lite_program(function, state) for function in functions]
    forms = collections.defaultdict[str, set[frozenset[Hashable]]](set)
    for program in programs:
        keys = collections.defaultdict[str, set[Hashable]](set)
        for weight in program.weights:
            if is_large(weight.value):
                keys[weight.name].add(weight.key)
        for name, own in keys.items():
            forms[name].add(frozenset(own))
    parameters = [p for function in functions for p in function.traced.parameters]
    readers = collections.Counter(p.key for p in parameters)
    disputed = {p.key for p in parameters if readers[p.key] > 1 and len(forms[p.name]) > 1}
    unfrozen = {*state, *disputed}
    if disputed:
        programs = [lite_program(function, unfrozen) for function in functions]
    return programs, unfrozen
