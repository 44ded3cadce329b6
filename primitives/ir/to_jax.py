"""A graph as a JAX function again, so that XLA gains from the passes too."""

import collections
import functools
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from . import int8
from .cost import size_per_example
from .evaluate import bind
from .graph import Graph, Node, Value, trace

type Arrays = list[jax.Array]
type Body = Callable[..., Arrays]

_LONG_ROW = 256  # elements


def _layer_norm(x: jax.Array, scale: jax.Array, offset: jax.Array, *, epsilon: float) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    factor = lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + epsilon)
    return centred * factor * _as_row(scale, x) + _as_row(offset, x)


def _as_row(vector: jax.Array, x: jax.Array) -> jax.Array:
    return lax.expand_dims(vector, range(x.ndim - 1))


def _clip(x: jax.Array, *, low: float, high: float) -> jax.Array:
    x = x if low == -jnp.inf else jnp.maximum(x, low)
    return x if high == jnp.inf else jnp.minimum(x, high)


# What each op of the passes that all targets share stands for.
_FUSED: dict[str, Callable[..., jax.Array]] = {
    "fmuladd": lambda x, y, z: x * y + z,
    "fused.bias_add": lambda y, bias: y + _as_row(bias, y),
    "fused.clip": _clip,
    "fused.complex": lax.complex,
    "fused.gelu": lambda x: 0.5 * x * (1 + lax.erf(x * 0.5**0.5)),
    "fused.hard_swish": jax.nn.hard_swish,
    "fused.int8_dot": int8.product,
    "fused.layer_norm": _layer_norm,
    "fused.leaky_relu": lambda x, *, slope: jax.nn.leaky_relu(x, slope),
    "fused.mean": lambda x, *, axes: x.mean(axes, keepdims=True),
    "fused.softmax": jax.nn.softmax,
    "fused.tanh_gelu": jax.nn.gelu,
}


def to_jaxpr(graph: Graph) -> core.Jaxpr:
    """The jaxpr of a graph whose nodes have no effects."""
    with jax.numpy_rank_promotion("allow"):
        return trace(functools.partial(_run, graph, {}), [v.aval for v in graph.inputs])[0]


def _run(graph: Graph, outer: MutableMapping[Value, Any], *args: jax.Array) -> Arrays:
    arrays = collections.ChainMap(dict(zip(graph.inputs, args, strict=True)), outer)

    def read(value: Value) -> jax.Array:
        return arrays[value] if value.constant is None else _constant(value)

    for node in graph.nodes:
        bodies = [functools.partial(_run, body, arrays) for body in node.bodies]
        with jax.named_scope(node.site.scope or node.op), node.settings():
            results = _apply(node, bodies, list(map(read, node.inputs)))
        arrays.update(zip(node.outputs, results, strict=True))
    return list(map(read, graph.outputs))


def _constant(value: Value) -> Any:
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(jnp.asarray(value.constant), dtype=value.dtype)
    return value.constant


def _apply(node: Node, bodies: Sequence[Body], operands: Arrays) -> Arrays:
    match node.op:
        case "cond":
            return lax.switch(operands[0], bodies)
        case "while":
            return _while(bodies[0], bodies[1], operands)
        case "scan":
            return _scan(bodies[0], operands, **node.params)
    if node.primitive:
        return bind(node, *operands)
    operands = list(map(jnp.asarray, operands))
    if fn := node.params.get("fn"):
        return [fn(*operands)]
    return [_FUSED[node.op](*operands, **node.params)]


def _while(test: Body, step: Body, initial: Arrays) -> Arrays:
    def advance(state: Arrays) -> Arrays:
        (running,), new = test(*state), step(*state)
        if not jnp.ndim(running):
            return new
        # Under vmap, the members that have finished keep their state.
        masks = [lax.broadcast_in_dim(running, x.shape, range(running.ndim)) for x in state]
        return list(map(lax.select, masks, new, state))

    return lax.while_loop(lambda state: jnp.any(test(*state)[0]), advance, initial)


def _scan(body: Body, operands: Arrays, *, carried: int, length: Any, reverse: bool) -> Arrays:
    def step(state: Arrays, items: tuple[jax.Array, Arrays]) -> tuple[Arrays, Arrays]:
        # A loop that finds its row by itself is not vectorized.
        rows = [lax.optimization_barrier(x) if _is_long(x) else x for x in items[1]]
        results = body(*state, *rows)
        return results[:carried], results[carried:]

    counter = lax.iota(jnp.int32, length)  # `scan` takes a symbolic length only from an operand
    final, stacks = lax.scan(
        step, operands[:carried], (counter, operands[carried:]), reverse=reverse
    )
    return [*final, *stacks]


def _is_long(row: jax.Array) -> bool:
    """A short one gets no barrier, which would keep a small loop from becoming one kernel."""
    return size_per_example(row.shape) >= _LONG_ROW
