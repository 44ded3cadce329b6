"""What `convert` and `save` need to know about the `call_tf` calls inside a JAX program."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import tensorflow as tf
from jax.extend import core

from .._compat.jax.primitives import discharge_refs
from .dtypes import is_differentiable, to_jax
from .errors import ConversionError
from .variables import SEED, draw_seed, from_operand, operand_type, to_operand

# Part of the key of JAX's tracing caches, so that a jitted function is traced anew to see the refs.
_BINDING = jax.make_user_context(None)
_local = threading.local()

# How a derivative repeats a primitive without its side effects. `call_tf` adds its own form.
SILENCED: dict[str, Callable[..., list[Any]]] = {}


def embedded_functions(jaxpr: Any) -> Iterator[Any]:
    """The TensorFlow function of each `call_tf` in the jaxpr, at any depth."""
    return map(_function, _calls(jaxpr))


def needs_graph(jaxpr: Any) -> bool:
    """Whether the program calls TensorFlow code that can't be part of an XLA module."""
    return any(
        _function(eqn).needs_graph or any(getattr(e, "ordered", False) for e in eqn.effects)
        for eqn in _calls(jaxpr)
        if not eqn.params.get("graph")  # with call_tf_graph=True, the module calls the function
    )


def _function(eqn: core.JaxprEqn) -> Any:
    return eqn.params.get("forward", eqn.params["function"])


def _calls(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("call_tf", "call_tf_tangent"):
            yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _calls(inner)


@dataclasses.dataclass(frozen=True)
class TfState:
    """The variables and the randomness of a program's `call_tf` calls, made explicit."""

    variables: list[tf.Variable]
    written: list[tf.Variable]
    random: bool

    @classmethod
    def of(cls, jaxpr: Any) -> TfState | None:
        functions = list(embedded_functions(jaxpr))
        variables = {id(v): v for function in functions for v in function.variables}
        written = {id(v): v for function in functions for v in function.written}
        random = any(function.is_random for function in functions)
        if not variables and not random:
            return None
        for variable in written.values():
            dtype = variable.dtype
            if is_differentiable(dtype) and to_jax(dtype).itemsize < dtype.size:
                raise ConversionError(
                    f"call_tf assigns to the {dtype.name} variable '{variable.name}', which the "
                    "converted function would round to 32 bits. Set jax_enable_x64."
                )
        return cls(list(variables.values()), list(written.values()), random)

    def trace(self, flat_fn: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> Any:
        """The pure jaxpr `(*args, *self.read()) -> (*results, *values for self.write)`."""

        def with_refs(*operands: Any) -> list[Any]:
            keys: list[int | str] = [*map(id, self.variables), *["seed"] * self.random]
            refs = dict(zip(keys, map(jax.new_ref, operands[len(avals) :]), strict=True))
            with bind_refs(refs):
                results = flat_fn(*operands[: len(avals)])
            return [*results, *(refs[id(variable)][...] for variable in self.written)]

        types = [*map(operand_type, self.variables), *[SEED] * self.random]
        return discharge_refs(jax.make_jaxpr(with_refs)(*avals, *types))

    def read(self) -> list[tf.Tensor]:
        values = [to_operand(variable.read_value()) for variable in self.variables]
        return [*values, draw_seed()] if self.random else values

    def write(self, values: Sequence[tf.Tensor]) -> None:
        for variable, value in zip(self.written, values, strict=True):
            variable.assign(from_operand(value, variable.dtype))


def bound_refs() -> dict[int | str, Any] | None:
    """While `TfState.trace` runs: the ref that stands for each variable, by id, and for "seed"."""
    return getattr(_local, "refs", None)


@contextlib.contextmanager
def bind_refs(refs: dict[int | str, Any] | None) -> Iterator[None]:
    outer, _local.refs = bound_refs(), refs
    try:
        with _BINDING(None if refs is None else object()):
            yield
    finally:
        _local.refs = outer


@contextlib.contextmanager
def collect_graph_calls() -> Iterator[list[Any]]:
    """Around an export: gathers XlaCallModule's `function_list`, for `call_tf_graph=True`."""
    outer, _local.graph_calls = graph_calls(), []
    try:
        yield _local.graph_calls
    finally:
        _local.graph_calls = outer


def graph_calls() -> list[Any] | None:
    return getattr(_local, "graph_calls", None)
