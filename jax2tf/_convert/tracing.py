"""The front end of `convert` and `save`: a Python function becomes a jaxpr with no hidden state."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax.extend import core

from .._base.embedded import TfState
from .._base.errors import ConversionError
from .._base.jaxprs import CUSTOM_RULES, argument_specs, constants, equations
from .._base.rerun import rerun
from .._base.types import PyTree
from .._compat.jax.jaxprs import place
from .._compat.jax.primitives import discharge_refs
from .._compat.jax.searching import searching_open_tables


@dataclasses.dataclass(frozen=True)
class TracedFunction:
    """`jaxpr` maps (*arguments, *TF state) to (*results, *new TF state)."""

    jaxpr: core.Jaxpr
    out_tree: Any
    tf_state: TfState | None  # what the function's `call_tf` calls read and write

    @property
    def layout(self) -> Any:
        """What the jaxpr's results stand for."""
        return self.out_tree


def trace(
    fn: Callable[..., PyTree],
    args: tuple[PyTree[jax.ShapeDtypeStruct], ...],
    kwargs: dict[str, PyTree[jax.ShapeDtypeStruct]],
    *,
    discharge: bool = False,
) -> TracedFunction:
    """Traces `fn` as `jax.jit` would. With `discharge`, the refs that it makes become values."""
    out_tree = None
    sizes = [size for leaf in jax.tree.leaves((args, kwargs)) for size in leaf.shape]
    is_open = any(map(jax.export.is_symbolic_dim, sizes))

    @functools.wraps(fn, updated=())  # JAX's own errors then use the author's names
    def flat_results(*args: PyTree, **kwargs: PyTree) -> list[jax.Array]:
        nonlocal out_tree
        with searching_open_tables() if is_open else contextlib.nullcontext():
            results, out_tree = jax.tree.flatten(fn(*args, **kwargs))
        return results

    jaxpr = jax.make_jaxpr(flat_results)(*args, **kwargs)
    if any(isinstance(constant, jax.Ref) for constant in constants(jaxpr)):
        raise ConversionError(
            "the function closes over a jax.Ref that cannot become a variable. For save, pass it "
            "in params: one inside a jitted closure or a custom derivative is out of reach. For "
            "convert, pass its value as an argument."
        )
    if tf_state := TfState.of(jaxpr):
        jaxpr = tf_state.trace(flat_results, args, kwargs)
    if tf_state or discharge:
        jaxpr = discharge_refs(_without_rules_on_state(jaxpr))
    return TracedFunction(jaxpr, out_tree, tf_state)


def _without_rules_on_state(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """A custom derivative cannot follow a ref that becomes a value, so it refuses to be taken."""
    calls = (eqn for eqn in equations(jaxpr) if eqn.primitive.name in CUSTOM_RULES)
    culprit = next((eqn for eqn in calls if any(_is_ref(v.aval) for v in eqn.invars)), None)
    if culprit is None:
        return jaxpr
    refusing = jax.custom_jvp(lambda results, operands: results)

    @refusing.defjvp
    def refuse(*_: PyTree) -> NoReturn:
        raise ConversionError(
            f"the function with a custom derivative at {place(culprit)} uses a jax.Ref or "
            "a TensorFlow variable itself, so its rule cannot be kept. Read the value outside of "
            "it, and pass that as an argument."
        )

    def call(primitive: core.Primitive, *operands: Any, **params: Any) -> list[jax.Array]:
        arrays = [x for x in operands if not _is_ref(jax.typeof(x))]
        if len(arrays) == len(operands):
            return primitive.bind(*operands, **primitive.get_bind_params(params))
        # The rule may give a derivative for an operand that the results do not vary with.
        return refusing(rerun(params["call_jaxpr"], operands, replacements), arrays)

    primitives = (core.primitives.custom_jvp_call_p, core.primitives.custom_vjp_call_p)
    replacements = {primitive.name: functools.partial(call, primitive) for primitive in primitives}
    guarded = jax.make_jaxpr(lambda args: rerun(jaxpr, args, replacements))
    return guarded(argument_specs(jaxpr.in_avals))


def _is_ref(aval: object) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)
