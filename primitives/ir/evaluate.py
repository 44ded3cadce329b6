"""Running a graph's node in JAX, to fold it or to hand it to XLA."""

import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .axes import is_static
from .graph import Node, Value
from .traits import is_elementwise, is_plain

# NumPy spares a compilation for each shape, and a copy of each weight that is only rearranged.
_REARRANGEMENTS = ("transpose", "reshape", "broadcast_in_dim", "concatenate", "slice")
_FLOAT_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_FOLDABLE = frozenset(
    {"split", "unstack", "stack", "rev", "pad", "gather", "dot_general", "cumsum"}
    | {"reduce_sum", "reduce_max", "reduce_min", "reduce_prod"}
)


def _rearrange(node: Node, x: np.ndarray, *more: np.ndarray) -> np.ndarray:
    params, shape = node.params, node.output.shape
    match node.op:
        case "transpose":
            return x.transpose(params["permutation"])
        case "reshape":
            return x.transpose(params["dimensions"] or range(x.ndim)).reshape(shape)
        case "concatenate":
            return np.concatenate([x, *more], params["dimension"])
        case "slice":
            strides = params["strides"] or [1] * x.ndim
            return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
    padded = x.reshape(x.shape + (1,) * (len(shape) - x.ndim))
    return np.broadcast_to(
        np.moveaxis(padded, range(x.ndim), params["broadcast_dimensions"]), shape
    )


def bind(node: Node, *args: ArrayLike) -> list[jax.Array]:
    """Applies the node's primitive to JAX values."""
    assert node.primitive is not None
    if is_elementwise(node.op):  # rewrites leave out broadcasts that JAX wants spelled out
        args = tuple(jnp.broadcast_to(arg, node.output.shape) for arg in args)
    result = node.primitive.bind(*args, **node.primitive.get_bind_params(node.params))
    return list(result) if node.primitive.multiple_results else [result]


def can_evaluate(node: Node) -> bool:
    """Whether the node is a pure function of plain arrays of known shapes."""
    return (
        node.primitive is not None
        and is_plain(node)
        and (is_elementwise(node.op) or node.op in _REARRANGEMENTS or node.op in _FOLDABLE)
        and all(is_static(*value.shape) for value in (*node.inputs, *node.outputs))
    )


def evaluate(node: Node, args: Sequence[np.ndarray]) -> list[np.ndarray]:
    if node.op in _REARRANGEMENTS:
        return [_rearrange(node, *args)]
    if node.op in _FLOAT_ARITHMETIC and all(
        value.dtype == np.float32 for value in (*node.inputs, node.output)
    ):
        with np.errstate(all="ignore"):
            return [np.asarray(_FLOAT_ARITHMETIC[node.op](*args))]
    wide = any(value.dtype.itemsize == 8 for value in (*node.inputs, *node.outputs))
    with jax.ensure_compile_time_eval(), jax.enable_x64(wide or jax.config.jax_enable_x64):
        return [np.asarray(result) for result in bind(node, *args)]


def can_store(node: Node) -> bool:
    """Whether to store the results in place of the operands, which a broadcast would outgrow."""
    return can_evaluate(node) and _bytes(node.outputs) <= _bytes(node.inputs)


def _bytes(values: Iterable[Value]) -> int:
    return sum(math.prod(value.shape) * value.dtype.itemsize for value in values)
