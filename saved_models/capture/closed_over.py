"""Turning the arrays that a function closes over, which JAX keeps as constants, into arguments."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jax2tf._base.dtypes import is_differentiable
from jax2tf._base.jaxprs import CALLS
from jax2tf._base.rerun import RETRACE
from jax2tf.primitives.ir.graph import CONTROL_FLOW

from .parameters import Found, Parameter, is_array

# Up to here, indices and nameless constants are of more use to the rules as constants.
_FEW_ELEMENTS = 16
_NAMELESS = "constant"


def buffer_key(array: np.ndarray) -> Hashable:
    """Equal for views of the same elements, as long as both are alive."""
    return array.ctypes.data, array.shape, array.strides, array.dtype


@dataclasses.dataclass(frozen=True)
class Use:
    """A constant that is a parameter, or NumPy's `.T` of one."""

    parameter: Parameter
    transposed: bool = False


class ClosedOver:
    """Tells which of the arrays that the function can reach a constant came from."""

    def __init__(self, given: Sequence[Parameter], reachable: Found) -> None:
        # Next to a model or `params`, as for `jax.grad`, a closed-over array is not for training.
        self._trainable = not any(p.trainable and p.origin == "given" for p in given)
        self._known = {buffer_key(parameter.value): parameter for parameter in reversed(given)}
        self._arrays = [(path, item) for path, item in reachable if is_array(item) and item.ndim]
        self._by_id = {id(item): path for path, item in self._arrays}
        self._by_buffer = {
            buffer_key(item): (path, item)
            for path, item in self._arrays
            if isinstance(item, np.ndarray)
        }
        self._found: dict[int, Parameter] = {}

    def identify(self, constants: Sequence[Any]) -> dict[int, Use]:
        """The constants that deserve a variable, by id."""
        uses: dict[int, Use] = {}
        for constant in constants:
            if id(constant) not in uses and (use := self._identify(constant, uses)):
                uses[id(constant)] = use
        nameless = [use.parameter for use in uses.values() if use.parameter.name == _NAMELESS]
        if len(nameless) < len(uses):
            # Beside weights that have names, these are tables or masks that the function computed.
            for parameter in nameless:
                parameter.trainable = False
        return uses

    def _identify(self, constant: Any, uses: Mapping[int, Use]) -> Use | None:
        array = np.asarray(Parameter.stored(constant))
        is_few = array.size <= _FEW_ELEMENTS
        if is_few and not (array.ndim and is_differentiable(array.dtype)):
            return None
        for transposed, view in ((False, array), (True, array.T)):
            if known := self._known.get(buffer_key(view)):
                return Use(known, transposed)
            if entry := self._by_buffer.get(buffer_key(view)):
                return Use(self._parameter(*entry), transposed)
        if id(constant) in self._by_id:
            return Use(self._parameter(self._by_id[id(constant)], constant))
        # JAX copies a NumPy array when it narrows its dtype.
        equal = [entry for entry in self._by_buffer.values() if _is_copy(array, entry[1])]
        taken = {id(use.parameter.source) for use in uses.values()}
        if equal:
            return Use(self._parameter(*min(equal, key=lambda entry: id(entry[1]) in taken)))
        if is_few:
            return None
        return Use(Parameter(_NAMELESS, constant, buffer_key(array), self._trainable, "found"))

    def _parameter(self, path: Sequence[str], array: Any) -> Parameter:
        if id(array) not in self._found:
            name, trainable = (
                "/".join(path) or "params",
                self._trainable and "batch_stats" not in path,
            )
            self._found[id(array)] = Parameter(name, array, (id(array), 0), trainable, "found")
        return self._found[id(array)]


def _is_copy(array: np.ndarray, original: np.ndarray) -> bool:
    return (
        array.shape == original.shape
        and array.dtype == jax.dtypes.canonicalize_dtype(original.dtype)
        and np.array_equal(array.flat[:16], original.flat[:16].astype(array.dtype))
        and np.array_equal(array, original.astype(array.dtype, copy=False))
    )


def constants(jaxpr: Any, *, keep_derivatives: bool) -> Iterator[Any]:
    """The constants of a jaxpr, with those that a nested `jit` keeps to itself."""
    yield from jaxpr.consts
    for eqn in jaxpr.eqns:
        for inner in _bodies(eqn, keep_derivatives):
            yield from constants(inner, keep_derivatives=keep_derivatives)


def _bodies(eqn: core.JaxprEqn, keep_derivatives: bool) -> Sequence[Any]:
    name, params = eqn.primitive.name, eqn.params
    if CALLS.get(name) in params:
        # Opening such a call would lose its derivative rule.
        return () if keep_derivatives and name.startswith("custom_") else [params[CALLS[name]]]
    if name not in CONTROL_FLOW:
        return ()
    names = ("jaxpr", "cond_jaxpr", "body_jaxpr")
    return params.get("branches") or [params[name] for name in names if name in params]


@dataclasses.dataclass(frozen=True)
class Substitution:
    """Evaluates jaxprs with `values`, by id, in place of their constants."""

    values: Mapping[int, Any]

    def run(self, jaxpr: Any, *args: Any) -> list[Any]:
        eqns = [self._reopened(eqn) if self._holds_any(eqn) else eqn for eqn in jaxpr.eqns]
        values = [self.values.get(id(constant), constant) for constant in jaxpr.consts]
        return list(jax.core.eval_jaxpr(jaxpr.replace(eqns=eqns), values, *args))

    def _holds_any(self, eqn: core.JaxprEqn) -> bool:
        return any(
            id(constant) in self.values
            for body in _bodies(eqn, keep_derivatives=True)
            for constant in constants(body, keep_derivatives=True)
        )

    def _reopened(self, eqn: core.JaxprEqn) -> core.JaxprEqn:
        return eqn.replace(primitive=_PythonCall(lambda *args: self._retrace(eqn, args)), params={})

    def _retrace(self, eqn: core.JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
        if retrace := RETRACE.get(eqn.primitive.name):
            return jax.tree.leaves(retrace(self.run, list(args), eqn.params))
        return self.run(_bodies(eqn, keep_derivatives=True)[0], *args)


class _PythonCall(core.Primitive):
    """Lets JAX's own evaluator, which keeps source lines and name scopes, call a function."""

    multiple_results = True

    def __init__(self, fn: Callable[..., Sequence[Any]]) -> None:
        super().__init__("python_call")
        self._fn = fn

    def bind(self, *args: Any, **params: Any) -> list[Any]:
        return list(self._fn(*args))
