"""Requests that fail one of the model's own checks, such as an `eqx.error_if`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
import tensorflow as tf
from jax.extend import core

from jax2tf._base.errors import VerificationError
from jax2tf._base.types import NamedArrays
from jax2tf.primitives.standalone import standalone

from ..capture.traced_signature import TracedSignature
from ..runtime.engine import Engine
from . import examples


class FailedCheckError(VerificationError):
    """The user's function refuses a request in JAX."""


@contextlib.contextmanager
def explained(jaxpr: core.Jaxpr, args: Sequence[np.ndarray]) -> Iterator[None]:
    """Around a run of `jaxpr`, for which JAX would report only that a callback has failed."""
    try:
        yield
    except jax.errors.JaxRuntimeError, ValueError:
        program = standalone(jaxpr)
        if not program.checks:
            raise
        state = program.checks.split(jax.jit(core.jaxpr_as_fun(program.jaxpr))(*args))[1]
        code, *values = (tf.constant(np.asarray(x)) for x in state)
        if not code:
            raise
        message = program.checks.message(code, values).numpy().decode()
        line = program.checks.lines[int(code) - 1]
        raise FailedCheckError(f"the check at {line} fails with: {message:.300}") from None


def passing(
    function: TracedSignature,
    requests: Sequence[NamedArrays],
    run: Callable[[NamedArrays], object],
    *,
    are_made_up: bool,
) -> list[NamedArrays]:
    """The requests, with other values in place of those that we made up and that fail a check.

    Raises:
        FailedCheckError: One of the user's examples fails, or all that we could make up.
    """
    if not function.standalone.checks:
        return list(requests)
    found, failures = [], []
    for index, request in enumerate(requests):
        for candidate in [request, *(examples.like(function, request) if are_made_up else ())]:
            try:
                run(candidate)
            except FailedCheckError as failure:
                if not (are_made_up or examples.is_added(request)):
                    raise FailedCheckError(f"on examples[{index}], {failure}") from None
                failures.append(failure)
            else:
                found.append(candidate)
                break
    if failures and not found:
        raise FailedCheckError(
            f"on made-up inputs, {failures[0]}\nPass examples that are valid requests."
        )
    return found


def is_answered(engine: Engine, signature: str, request: NamedArrays) -> bool:
    """A server does not load a model whose warm-up fails."""
    try:
        engine(signature, request)
    except VerificationError:
        return False
    return True
