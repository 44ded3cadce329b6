"""The front end of `convert` and `save`: a Python function becomes a jaxpr with no hidden state."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from .._base.embedded import TfState
from .._base.errors import ConversionError
from .._base.jaxprs import constants
from .._base.types import PyTree
from .._compat.jax.high_level import lowered
from .._compat.jax.primitives import discharge_refs


@dataclasses.dataclass(frozen=True)
class TracedFunction:
    """`jaxpr` maps (*arguments, *TF state) to (*results, *new TF state)."""

    jaxpr: core.Jaxpr
    out_tree: Any
    tf_state: TfState | None  # what the function's `call_tf` calls read and write


def trace(
    fn: Callable[..., PyTree],
    args: tuple[PyTree[jax.ShapeDtypeStruct], ...],
    kwargs: dict[str, PyTree[jax.ShapeDtypeStruct]],
    *,
    discharge: bool = False,
) -> TracedFunction:
    """Traces `fn` as `jax.jit` would. With `discharge`, the refs that it makes become values."""
    out_tree = None

    @functools.wraps(fn, updated=())  # JAX's own errors then use the author's names
    def flat_results(*args: PyTree, **kwargs: PyTree) -> list[jax.Array]:
        nonlocal out_tree
        results, out_tree = jax.tree.flatten(fn(*args, **kwargs))
        return results

    jaxpr = jax.make_jaxpr(flat_results)(*args, **kwargs)
    if any(isinstance(constant, jax.Ref) for constant in constants(jaxpr)):
        raise ConversionError(
            "the function closes over a jax.Ref that cannot become a variable. For save, pass it "
            "in params: one inside a jitted closure or a custom derivative is out of reach. For "
            "convert, pass its value as an argument."
        )
    if tf_state := TfState.of(lowered(jaxpr)):
        jaxpr = tf_state.trace(flat_results, args, kwargs)
    if tf_state or discharge:
        jaxpr = discharge_refs(jaxpr)
    return TracedFunction(jaxpr, out_tree, tf_state)
