"""Follows open sizes through a graph, to find ops that could make one size a special case."""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from jax2tf._base.graphs.walk import bodies

from .samples import LARGE

_MEASURES = frozenset({"Shape", "ShapeN", "Size"})
_SLICES = frozenset({"Slice", "StridedSlice"})
# Of polynomials in the sizes, these make polynomials.
_POLYNOMIAL = _SLICES | frozenset(
    "Add AddV2 Cast ConcatV2 ExpandDims GatherV2 Identity Mul Neg Pack Prod Reshape Squeeze Sub "  # noqa: SIM905
    "Sum Unpack".split()
)
# These take sizes, and give arrays.
_SHAPED = _SLICES | {"BroadcastTo", "Fill", "OneHot", "Pad", "PadV2", "Range", "Reshape", "Tile"}


def irregular_use(graph: tf.Graph) -> tf.Operation | None:
    """An op that compares, divides or clamps a size, or that cuts beyond the sampled sizes.

    The compiler works out whatever follows from the sizes and constants alone, and so hides it.
    """
    sized: set[tf.Operation] = set()
    constant: set[tf.Operation] = set()
    for op in graph.get_operations():
        sources = {tensor.op for tensor in op.inputs}
        for body, _ in bodies(op):
            if found := irregular_use(body):
                return found
        if op.type in _SLICES and _is_open(op.inputs[:1]) and any(map(_is_far, op.inputs[1:])):
            return op
        if op.type in _MEASURES and _is_open(op.inputs):
            sized.add(op)
        elif op.type in ("Const", *_MEASURES) or (sources and sources <= constant):
            constant.add(op)
        elif sources & sized:
            if bodies(op):
                return op
            if sources <= sized | constant and not (op.type in _SHAPED and _is_open(op.outputs)):
                if op.type not in _POLYNOMIAL:
                    return op
                sized.add(op)
    return None


def _is_open(tensors: Iterable[tf.Tensor]) -> bool:
    return not all(tensor.shape.is_fully_defined() for tensor in tensors)


def _is_far(bounds: tf.Tensor) -> bool:
    known = tf.get_static_value(bounds, partial=True)
    return any(bound is not None and abs(bound) >= LARGE for bound in np.ravel(known))
