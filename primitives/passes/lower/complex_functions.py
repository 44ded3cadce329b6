"""Functions of complex numbers, each written with their parts or with the functions above it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...ir import Node, is_static

type Array = jax.Array


def _multiply(x: Array, y: Array) -> Array:
    return lax.complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


def _abs(z: Array) -> Array:
    """Squares of the parts could overflow or vanish, so this squares their ratio."""
    a, b = abs(z.real), abs(z.imag)
    larger, smaller = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    ratio = jnp.where(a == b, 1, smaller / larger)
    return larger * jnp.sqrt(1 + ratio * ratio)


def _divide(x: Array, y: Array) -> Array:
    scale = abs(y.real) + abs(y.imag)
    c, d = jnp.where(scale == 0, 1, y.real / scale), jnp.where(scale == 0, 0, y.imag / scale)
    size = (c * c + d * d) * scale
    return lax.complex((x.real * c + x.imag * d) / size, (x.imag * c - x.real * d) / size)


def _sign(z: Array) -> Array:
    size = jnp.where(z == 0, 1, abs(z))
    return lax.complex(z.real / size, z.imag / size)


def _exp(z: Array) -> Array:
    size = jnp.exp(z.real)
    imaginary = jnp.where(z.imag == 0, z.imag, size * jnp.sin(z.imag))
    return lax.complex(size * jnp.cos(z.imag), imaginary)


def _expm1(z: Array) -> Array:
    real = jnp.expm1(z.real) * jnp.cos(z.imag) - 2 * jnp.sin(z.imag / 2) ** 2
    return lax.complex(real, _exp(z).imag)


def _log(z: Array) -> Array:
    return lax.complex(jnp.log(abs(z)), lax.atan2(z.imag, z.real))


def _log1p(z: Array) -> Array:
    far = _log(lax.complex(1 + z.real, z.imag))
    near = jnp.log1p(z.real * (2 + z.real) + z.imag * z.imag) / 2
    return lax.complex(jnp.where(abs(z) < 0.5, near, far.real), far.imag)


def _sqrt(z: Array) -> Array:
    larger = jnp.sqrt(abs(z.real) / 2 + abs(z) / 2)
    smaller = jnp.where(larger == 0, 0, abs(z.imag) / (2 * larger))
    imaginary = jnp.where(z.real < 0, larger, smaller) * jnp.where(z.imag < 0, -1, 1)
    return lax.complex(jnp.where(z.real < 0, smaller, larger), imaginary)


def _power(x: Array, y: Array) -> Array:
    y = y.astype(x.dtype)
    return jnp.where(y == 0, 1, jnp.where((x == 0) & (y.real > 0), 0, jnp.exp(y * jnp.log(x))))


def _integer_power(z: Array, exponent: int) -> Array:
    if exponent < 0:
        return 1 / _integer_power(z, -exponent)
    if exponent < 2:
        return z if exponent else jnp.ones_like(z)
    even = _integer_power(z * z, exponent // 2)
    return z * even if exponent % 2 else even


def _sinh(z: Array) -> Array:
    return lax.complex(jnp.sinh(z.real) * jnp.cos(z.imag), jnp.cosh(z.real) * jnp.sin(z.imag))


def _cosh(z: Array) -> Array:
    return lax.complex(jnp.cosh(z.real) * jnp.cos(z.imag), jnp.sinh(z.real) * jnp.sin(z.imag))


def _tanh(z: Array) -> Array:
    real = jnp.clip(z.real, -40, 40)  # it is flat beyond, and the squares stay finite
    sinh, cos = jnp.sinh(real), jnp.cos(z.imag)
    size = sinh * sinh + cos * cos
    return lax.complex(sinh * jnp.cosh(real) / size, jnp.sin(z.imag) * cos / size)


def _times_i(z: Array) -> Array:
    return lax.complex(-z.imag, z.real)


def _ordered(compare: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    return jnp.where(x.real == y.real, compare(x.imag, y.imag), compare(x.real, y.real))


def _product(z: Array, axes: Sequence[int]) -> Array:
    for axis in axes:
        while (count := z.shape[axis]) > 1:
            left, right, odd = jnp.split(z, [count // 2, count // 2 * 2], axis)
            z = jnp.concatenate([left * right, odd], axis) if count % 2 else left * right
    return z.squeeze(tuple(axes))


_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "conj": lambda z: lax.complex(z.real, -z.imag),
    "eq": lambda x, y: (x.real == y.real) & (x.imag == y.imag),
    "ne": lambda x, y: (x.real != y.real) | (x.imag != y.imag),
    **{op: functools.partial(_ordered, getattr(lax, op)) for op in ("lt", "le", "gt", "ge")},
    "max": lambda x, y: jnp.where(_ordered(lax.gt, x, y), x, y),
    "min": lambda x, y: jnp.where(_ordered(lax.lt, x, y), x, y),
    "mul": _multiply,
    "square": lambda z: z * z,
    "abs": _abs,
    "div": _divide,
    "sign": _sign,
    "exp": _exp,
    "exp2": lambda z: _exp(z * math.log(2)),
    "expm1": _expm1,
    "logistic": lambda z: 1 / (1 + _exp(-z)),
    "log": _log,
    "log1p": _log1p,
    "sqrt": _sqrt,
    "rsqrt": lambda z: 1 / _sqrt(z),
    "pow": _power,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda z: -_times_i(_sinh(_times_i(z))),
    "cos": lambda z: _cosh(_times_i(z)),
    "tan": lambda z: -_times_i(_tanh(_times_i(z))),
}


def form(node: Node) -> Callable[..., Any] | None:
    """A function of the node's operands that gives its result, if there is one here."""
    params = node.params
    match node.op:
        case "mul" if any(value.dtype != node.output.dtype for value in node.inputs):
            return lambda x, y: x.astype(node.output.dtype) * y.astype(node.output.dtype)
        case "integer_pow" if is_static(params["y"]):
            return lambda z: _integer_power(z, params["y"])
        case "cumprod" if is_static(node.output.shape[params["axis"]]):
            return lambda z: lax.associative_scan(lax.mul, z, params["reverse"], params["axis"])
        case "reduce_prod":
            sizes = [node.inputs[0].shape[axis] for axis in params["axes"]]
            if is_static(*sizes) and 0 not in sizes:
                return lambda z: _product(z, params["axes"])
    return _ELEMENTWISE.get(node.op)
