"""Cutting a run of equations out of a program, and running it in JAX."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jax2tf._base.dtypes import is_key, physical_shape
from jax2tf._base.sizes import Sizes
from jax2tf.primitives.ir import Graph, Value
from jax2tf.primitives.ir.to_jax import to_jaxpr
from jax2tf.primitives.program import Weight

# From a piece's inputs to its outputs, as TensorFlow holds them: a PRNG key is its words.
type Run = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Known:
    """What all pieces of a program share during one request."""

    sizes: Mapping[str, int]  # the dimension variables
    scope: jax.export.SymbolicScope | None
    weights: Mapping[Value, Weight]  # the inputs that never change

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(Sizes(self.sizes).shape(physical_shape(value.aval)))


def cut(graph: Graph, start: int, stop: int) -> Graph:
    """These nodes as a graph, from all that they read to all that the later ones read of them."""
    piece = Graph([], graph.nodes[start:stop], [])
    own = {value for node in piece.walk() for value in node.outputs}
    own.update(value for body in piece.nested() for value in body.inputs)
    read = dict.fromkeys(value for node in piece.nodes for value in node.reads())
    needed = {*graph.outputs, *(value for node in graph.nodes[stop:] for value in node.reads())}
    piece.inputs = [value for value in read if value.constant is None and value not in own]
    piece.outputs = [value for node in piece.nodes for value in node.outputs if value in needed]
    return piece


def in_jax(piece: Graph, known: Known) -> Run:
    """The piece as `jax.jit` computes it."""
    jaxpr = to_jaxpr(piece)
    call: Any = jax.jit(lambda _, *args: core.jaxpr_as_fun(jaxpr)(*args))
    # An empty array of shape (0, b, h) tells an export its dimension variables.
    sizes = np.zeros((0, *known.sizes.values()), np.float32)
    if known.scope:
        dims = jax.export.symbolic_shape(", ".join(["0", *known.sizes]), scope=known.scope)
        specs = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in piece.inputs]
        export = jax.export.export(call, platforms=["cpu"])
        call = jax.jit(export(jax.ShapeDtypeStruct(dims, sizes.dtype), *specs).call)

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(map(_as_stored, call(sizes, *map(_as_traced, arrays, piece.inputs))))

    return run


def _as_traced(array: np.ndarray, value: Value) -> Any:
    if is_key(value.dtype):
        return jax.random.wrap_key_data(jax.numpy.asarray(array), dtype=value.dtype)
    return np.zeros(array.shape, value.dtype) if value.dtype == jax.dtypes.float0 else array


def _as_stored(array: jax.Array) -> np.ndarray:
    if array.dtype == jax.dtypes.float0:
        return np.zeros(array.shape, bool)
    return np.asarray(jax.random.key_data(array) if is_key(array.dtype) else array)
