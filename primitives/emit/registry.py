"""The table of rules, keyed by primitive name."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from jax.extend.core import Primitive

from jax2tf._base.dtypes import is_key

from ..ir.traits import DECLARED_ELEMENTWISE
from .context import Context, Declined
from .emulation import run_flat, run_on_key_words, run_widened
from .tensors import MAX_BROADCAST_RANK

# Parameters that change no value on one device, or only its rounding.
_HINTS = frozenset({"sharding", "out_sharding", "precision", "accuracy", "reduction_order"})

# Primitives that only move elements. Their rules never see a PRNG key, only its words.
_MOVES = frozenset(
    {"broadcast_in_dim", "concatenate", "dynamic_slice", "dynamic_update_slice", "gather", "pad"}
    | {"rev", "scatter", "select_n", "split", "tile", "transpose"}
)


@dataclasses.dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    elementwise: bool
    widen: Collection[tf.DType] | None
    parameters: frozenset[str] | None  # None: the rule takes any


RULES: dict[str, Rule] = {}


def rule[RuleFunction: Callable[..., Any]](
    *primitives: str | Primitive,
    elementwise: bool = False,
    widen: Collection[tf.DType] | None = None,
) -> Callable[[RuleFunction], RuleFunction]:
    """Registers a function as the TensorFlow form of these primitives, replacing any other.

    The function takes a `Context`, a tensor for each operand, and the primitive's parameters as
    keywords. An equation with a parameter that the function doesn't name is declined, unless its
    value is None. Gradients come from the primitive's JAX rules, and not from these ops.

    Args:
        *primitives: JAX primitives, or their names.
        elementwise: The function accepts operands of any shapes that broadcast together.
        widen: Types to compute in float32, int32 or int64, and then cast back. If given, even
            empty, the types that TensorFlow or TFLite can't compute at all are widened too.

    Raises:
        TypeError: No primitive is given. The conversion raises it too, if the function's results
            differ from JAX's in number, shape or type.

    Example:
        ```python
        @rule(shrink_p, elementwise=True)
        def shrink(ctx, x, *, threshold):
            return x - tf.clip_by_value(x, -threshold, threshold)
        ```
    """
    if not primitives or not all(isinstance(p, str | Primitive) for p in primitives):
        raise TypeError('rule takes JAX primitives or their names, as in @rule("my_primitive")')
    names = [p if isinstance(p, str) else p.name for p in primitives]

    def register(function: RuleFunction) -> RuleFunction:
        spec = inspect.getfullargspec(function)
        parameters = None if spec.varkw else frozenset(spec.args[1:] + spec.kwonlyargs)
        RULES.update(dict.fromkeys(names, Rule(function, elementwise, widen, parameters)))
        DECLARED_ELEMENTWISE.update(dict.fromkeys(names, elementwise))
        return function

    return register


# The decorator for most elementwise rules: those that are right in any wider type.
pointwise = functools.partial(rule, elementwise=True, widen=())


def one_to_one(
    ops: Mapping[str, Callable[..., Any]],
    *,
    elementwise: bool = False,
    widen: Collection[tf.DType] | None = None,
) -> None:
    """Like `rule`, for a table of functions that need no context."""

    def as_rule(op: Callable[..., Any]) -> Callable[..., Any]:
        function: Any = lambda ctx, *operands, **params: op(*operands, **params)
        function.__signature__ = inspect.signature(op)
        return function

    for name, op in ops.items():
        rule(name, elementwise=elementwise, widen=widen)(as_rule(op))


pointwise_table = functools.partial(one_to_one, elementwise=True, widen=())


def apply_rule(
    name: str, ctx: Context, operands: Sequence[tf.Tensor], params: Mapping[str, Any]
) -> list[tf.Tensor]:
    if name not in RULES:
        raise Declined("it has no rule")
    found = RULES[name]
    keywords = _keywords(found, params)

    def call(ctx: Context, operands: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if found.elementwise and len(ctx.out_aval.shape) > MAX_BROADCAST_RANK:
            return run_flat(call, ctx, operands)
        result = found.function(ctx, *operands, **keywords)
        if result is None and not ctx.out_avals:
            return []
        results = list(result) if isinstance(result, list | tuple) else [result]
        if result is None or len(results) != len(ctx.out_avals):
            raise TypeError(
                f"the rule for {name} must return {len(ctx.out_avals)} tensor(s), not {result!r}"
            )
        return results

    def emit(ctx: Context, operands: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if found.widen is None or any(is_key(aval.dtype) for aval in ctx.in_avals):
            return call(ctx, operands)
        return run_widened(call, ctx, operands, found.widen)

    if name in _MOVES and is_key(ctx.out_aval.dtype):
        return run_on_key_words(emit, ctx, operands)
    return emit(ctx, operands)


def _keywords(found: Rule, params: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters that the rule names. Ignoring another could give a wrong result."""
    known = params.keys() if found.parameters is None else found.parameters
    for key, value in params.items():
        if key not in known and key not in _HINTS and value is not None:
            raise Declined(f"its rule does not know the parameter {key}={value!r}")
    return {key: _with_python_ints(value) for key, value in params.items() if key in known}


def _with_python_ints(value: object) -> object:
    """`jax.vmap` leaves NumPy integers in parameters, which some TensorFlow ops reject."""
    if type(value) is tuple:
        return tuple(map(_with_python_ints, value))
    return int(value) if isinstance(value, np.int32 | np.int64) else value
