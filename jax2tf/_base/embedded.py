"""What `convert` and `save` need to know about the `call_tf` calls inside a JAX program."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import tensorflow as tf
from jax.extend import core

from .dtypes import is_differentiable, to_jax
from .errors import ConversionError
from .jaxprs import equations
from .types import PyTree, Tensors
from .variables import SEED, draw_seed, from_operand, operand_type, to_operand

# Part of the key of JAX's tracing caches, so that a jitted function is traced anew to see the refs.
_BINDING = jax.make_user_context(None)
_refs = contextvars.ContextVar[dict[int | str, Any] | None]("refs", default=None)
_graph_calls = contextvars.ContextVar[list[Any] | None]("graph_calls", default=None)

# How a derivative repeats a primitive without its side effects. `call_tf` adds its own form.
SILENCED: dict[str, Callable[..., list[jax.Array]]] = {
    "debug_print": lambda *_, **__: [],
    "debug_callback": lambda *_, **__: [],
}


def embedded_functions(jaxpr: core.Jaxpr) -> Iterator[Any]:
    """The TensorFlow function of each `call_tf` in the jaxpr, at any depth."""
    return map(_function, _calls(jaxpr))


def needs_graph(jaxpr: core.Jaxpr) -> bool:
    """Whether the program calls TensorFlow code that can't be part of an XLA module."""
    return any(map(_needs_graph, _calls(jaxpr)))


def _needs_graph(eqn: core.JaxprEqn) -> bool:
    function = _function(eqn)
    if eqn.params.get("graph"):  # with call_tf_graph=True, the module calls the function
        return function.would_wrap_in_xla
    return function.needs_graph or any(getattr(e, "ordered", False) for e in eqn.effects)


def _function(eqn: core.JaxprEqn) -> Any:
    return eqn.params.get("forward", eqn.params["function"])


def _calls(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    return (e for e in equations(jaxpr) if e.primitive.name in ("call_tf", "call_tf_tangent"))


@dataclasses.dataclass(frozen=True)
class TfState:
    """The variables and the randomness of a program's `call_tf` calls, made explicit."""

    variables: list[tf.Variable]
    written: list[tf.Variable]
    random: bool

    @classmethod
    def of(cls, jaxpr: core.Jaxpr) -> TfState | None:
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

    def trace(
        self, fn: Callable[..., list[jax.Array]], args: tuple[PyTree, ...], kwargs: PyTree
    ) -> core.Jaxpr:
        """The jaxpr `(*arguments, *self.read()) -> (*results, *values for self.write)`."""
        types: dict[int | str, Any] = {id(v): operand_type(v) for v in self.variables}
        if self.random:
            types["seed"] = SEED

        def with_refs(args: PyTree, kwargs: PyTree, state: list[jax.Array]) -> list[jax.Array]:
            refs = dict(zip(types, map(jax.new_ref, state)))
            with bind_refs(refs):
                results = fn(*args, **kwargs)
            return [*results, *(refs[id(variable)][...] for variable in self.written)]

        return jax.make_jaxpr(with_refs)(args, kwargs, list(types.values()))

    def read(self) -> Tensors:
        values = [to_operand(variable.read_value()) for variable in self.variables]
        return [*values, draw_seed()] if self.random else values

    def write(self, values: Sequence[tf.Tensor]) -> None:
        for variable, value in zip(self.written, values, strict=True):
            variable.assign(from_operand(value, variable.dtype))


def bound_refs() -> dict[int | str, Any] | None:
    """While `TfState.trace` runs: the ref that stands for each variable, by id, and for "seed"."""
    return _refs.get()


@contextlib.contextmanager
def bind_refs(refs: dict[int | str, Any] | None) -> Iterator[None]:
    with _refs.set(refs), _BINDING(None if refs is None else object()):
        yield


@contextlib.contextmanager
def collect_graph_calls() -> Iterator[list[Any]]:
    """Around an export: gathers XlaCallModule's `function_list`, for `call_tf_graph=True`."""
    calls: list[Any] = []
    with _graph_calls.set(calls):
        yield calls


def graph_calls() -> list[Any] | None:
    return _graph_calls.get()
