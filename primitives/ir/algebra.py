"""Expands arithmetic into a sum of products, so that one pattern matches every way to write it."""

import collections
import math
from collections.abc import Collection, Iterator, Mapping

from .graph import Value
from .matching import scalar_of

type Term = frozenset[tuple[Value, int]]  # values and their powers
type Polynomial = dict[Term, float]

ARITHMETIC = ("add", "add_any", "sub", "neg", "mul", "div", "square", "integer_pow", "pow")
_DEPTH = 6


def term(*values: Value) -> Term:
    return frozenset(collections.Counter(values).items())


def ancestors(value: Value) -> Iterator[Value]:
    """The value and what it is computed from by a little arithmetic, nearest first."""
    level = [value]
    for _ in range(_DEPTH + 1):
        yield from level
        nodes = (v.node for v in level if v.node and v.op in ARITHMETIC)
        level = list(dict.fromkeys(operand for node in nodes for operand in node.inputs))


def expand(value: Value, variables: Collection[Value], depth: int = _DEPTH) -> Polynomial:
    """`value` in terms of `variables`. A part that involves none of them stays one factor."""
    if (number := scalar_of(value)) is not None:
        return {term(): float(number)}
    opaque = {term(value): 1.0}
    node = value.node
    if value in variables or not depth or not node or node.op not in ARITHMETIC:
        return opaque
    parts = [expand(operand, variables, depth - 1) for operand in node.inputs]
    if not any(factor in variables for part in parts for t in part for factor, _ in t):
        return opaque
    a, b = parts[0], parts[-1]
    match node.op:
        case "add" | "add_any":
            return _sum(a, b)
        case "sub":
            return _sum(a, _product(b, {term(): -1.0}))
        case "neg":
            return _product(a, {term(): -1.0})
        case "mul" | "square" if len(a) * len(b) <= 8:
            return _product(a, b)
        case "div" if len(b) == 1 and all(b.values()):
            return _product(a, {frozenset((v, -p) for v, p in t): 1 / c for t, c in b.items()})
        case "integer_pow" | "pow" if len(a) == 1:
            exponent = node.params["y"] if node.op == "integer_pow" else scalar_of(node.inputs[1])
            return _product(a, _product(a, a)) if exponent == 3 else opaque
    return opaque


def equal(a: Mapping[Term, float], b: Mapping[Term, float]) -> bool:
    """Whether the coefficients agree to float32's precision."""
    return a.keys() == b.keys() and all(math.isclose(a[t], b[t], rel_tol=3e-7) for t in a)


def _sum(a: Polynomial, b: Polynomial) -> Polynomial:
    # Terms that cancel stay, with a zero: inf - inf is not nothing.
    return {t: a.get(t, 0.0) + b.get(t, 0.0) for t in a | b}


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for left, x in a.items():
        for right, y in b.items():
            powers = collections.Counter(dict(left))
            powers.update(dict(right))
            key = frozenset(powers.items())
            result[key] = result.get(key, 0.0) + x * y
    return result
