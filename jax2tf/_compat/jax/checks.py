"""The equations of `checkify`, and those that call Python."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
from jax._src import callback, checkify, config, debugging
from jax.extend import core


class Failure(NamedTuple):
    """One way for a check to fail: the operand `failed` is true, and `code` equals `number`."""

    number: int
    failed: int
    code: int
    shown: list[int]  # the operands that the message may show
    exception: Callable[[list[Any]], Exception]  # given their values


def is_checkify(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive is checkify.check_p


def checkify_failures(eqn: core.JaxprEqn) -> list[Failure]:
    """The first that holds is the one to raise. A debug check does nothing, and so has none."""
    error = eqn.params["err_tree"].unflatten(range(len(eqn.invars)))
    avals: list[Any] = [operand.aval for operand in eqn.invars]
    types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    return [
        Failure(number, error._pred[effect], error._code[effect], shown, tree.unflatten)
        for number, tree in sorted(error._metadata.items())
        for effect, shown in error._payload.items()
        if not eqn.params["debug"]
        and tree.num_leaves == len(shown)
        and tree.unflatten([types[index] for index in shown]).get_effect_type() == effect
    ]


@contextlib.contextmanager
def raising_checks() -> Iterator[None]:
    """Lets `jax.jit` compile a `checkify.check`, and keeps it from logging a callback's error."""
    was_disabled, callback.logger.disabled = callback.logger.disabled, True
    try:
        with config.xla_runtime_errors(True):
            yield
    finally:
        callback.logger.disabled = was_disabled


def called_function(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
    """What a `jax.pure_callback` calls."""
    if eqn.primitive is not callback.pure_callback_p:
        return None
    return eqn.params["callback"].callback_func


def is_print(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive in (debugging.debug_print_p, debugging.debug_callback_p)


def without_printing(effects: Iterable[core.Effect]) -> frozenset[core.Effect]:
    return frozenset(effects) - {debugging.debug_effect, debugging.ordered_debug_effect}
