"""A jaxpr as one XlaCallModule op."""

import functools
import hashlib
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import tensorflow as tf
from jax.extend import core

from .._base.dtypes import (
    is_differentiable,
    is_narrower_than_a_byte,
    physical_shape,
    tensor_spec,
    to_tf,
)
from .._base.embedded import collect_graph_calls
from .._base.errors import ConversionError
from .._base.jaxprs import argument_specs, exported_callees
from .._base.shapes import whole_size_variables
from .._base.types import Tensors
from .._compat.jax import exports
from .._compat.tensorflow import tf_runtime
from .artifact import written_for
from .lowerings import portable_rules
from .target import Target

_ANY_PLATFORM = jax.export.DisabledSafetyCheck.platform()


class Shardings(NamedTuple):
    """The sharding, or None, of each argument and each result."""

    arguments: tuple[Any, ...]
    results: tuple[Any, ...]

    @classmethod
    def of(cls, jaxpr: core.Jaxpr) -> Shardings | None:
        """Those of the `jit` that is the whole program, if there is one."""
        if (eqn := _outer_jit(jaxpr)) is None:
            return None
        sides = (eqn.params["in_shardings"], eqn.params["out_shardings"])
        return cls(*(tuple(map(exports.specified, side)) for side in sides))


class Module:
    """A jaxpr, lowered and serialized for a target, that can be called in any number of graphs."""

    def __init__(
        self,
        jaxpr: core.Jaxpr,
        target: Target,
        *,
        name: str = "main",
        shardings: Shardings | None = None,
    ) -> None:
        shardings = shardings or Shardings.of(jaxpr)
        options = {}
        if eqn := _outer_jit(jaxpr):
            jaxpr, options["keep_unused"] = eqn.params["jaxpr"], eqn.params["keep_unused"]

        def run(*args: Any) -> Any:
            results = core.jaxpr_as_fun(jaxpr)(*map(_as_type, args, jaxpr.in_avals))
            return tuple(map(_as_type, results, map(_in_whole_bytes, jaxpr.out_avals)))

        run.__name__ = name
        callees = exported_callees(jaxpr)
        shardings = _for_enough_devices(shardings, callees, jaxpr)
        if shardings is not None:
            options.update(in_shardings=shardings.arguments, out_shardings=shardings.results)
        jitted = jax.jit(run, **options)
        platforms, checks = _platforms_and_checks(callees, target)
        specs = argument_specs(list(map(_in_whole_bytes, jaxpr.in_avals)))
        with collect_graph_calls() as graph_calls:
            self._exported = exported = exports.export(
                jitted, specs, platforms, checks, portable_rules()
            )
        version = min(target.reader.op_version, exported.calling_convention_version)
        reader = target.reader._replace(op_version=version)
        avals = [aval for function in (exported, *callees) for aval in function.in_avals]
        artifact = written_for(
            reader,
            exported.mlir_module_serialized,
            whole_size_variables(avals),
            on_cpu="cpu" in platforms,
        )
        refuse_jaxlib_kernels(artifact.jaxlib_kernels, [c.is_custom_call() for c in checks])
        self._kept = {i: tensor_spec(exported.in_avals[i]) for i in exported.module_kept_var_idx}
        self._result_types = [to_tf(aval.dtype) for aval in jaxpr.out_avals]
        results = [tensor_spec(aval) for aval in exported.out_avals]
        self._attributes: dict[str, Any] = {
            "module": artifact.module,
            "version": version,
            "platforms": [platform.upper() for platform in exported.platforms],
            "disabled_checks": [str(check) for check in checks],
            "use_shardy_partitioner": reader.reads_shardy and exports.uses_shardy(),
            "function_list": graph_calls,
            "Tout": [spec.dtype for spec in results],
            "Sout": [spec.shape for spec in results],
        }

    def call(self, args: Sequence[tf.Tensor]) -> Tensors:
        """Adds the op to the current graph."""
        exported = self._exported
        in_shardings, out_shardings = exports.boundary_shardings(exported)
        operands = [
            self._annotated(operand, in_shardings[index], exported.in_avals[index])
            for index, operand in zip(self._kept, self._operands(args))
        ]
        results = tf_runtime.call_module(operands, **self._attributes)
        results = list(map(self._annotated, results, out_shardings, exported.out_avals))
        return list(map(_cast, results, self._result_types))

    def executor(self) -> Callable[[Sequence[tf.Tensor]], Tensors]:
        """Runs the op on eager tensors, in the caller's thread, unseen by gradient tapes."""
        attributes = self._attributes
        # XLA compiles anew for each tf.function, so equal modules must share one.
        digest = hashlib.sha256(attributes["module"]).digest()
        called = [function.name for function in attributes["function_list"]]
        shared = _shared(repr({**attributes, "module": digest, "function_list": called}))
        if not shared:
            call = lambda *operands: tf_runtime.call_module(operands, **attributes)
            function = tf.function(call, autograph=False, jit_compile=True)
            shared.append(function.get_concrete_function(*self._kept.values()))
        execute = tf_runtime.eager_executor(shared[0])
        return lambda args: list(map(_cast, execute(self._operands(args)), self._result_types))

    def _operands(self, args: Sequence[tf.Tensor]) -> Tensors:
        return [_cast(args[index], spec.dtype) for index, spec in self._kept.items()]

    def _annotated(self, tensor: tf.Tensor, sharding: Any, aval: Any) -> tf.Tensor:
        if sharding is None:
            return tensor
        rank = len(physical_shape(aval))
        return tf_runtime.annotate_sharding(tensor, *exports.serialized_sharding(sharding, rank))


@functools.lru_cache(maxsize=64)
def _shared(key: Hashable) -> list[Any]:
    return []


def _in_whole_bytes(aval: Any) -> Any:
    """XLA packs narrower values and TensorFlow does not, so they cross in a wider type."""
    if not is_narrower_than_a_byte(aval.dtype):
        return aval
    return aval.update(dtype=jnp.dtype("float32" if is_differentiable(aval.dtype) else "int8"))


def _as_type(value: Any, aval: Any) -> Any:
    return value if jax.typeof(value).dtype == aval.dtype else value.astype(aval.dtype)


def _cast(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tensor if tensor.dtype is dtype else tf.cast(tensor, dtype)


def _outer_jit(jaxpr: core.Jaxpr) -> core.JaxprEqn | None:
    match jaxpr.eqns:
        case [eqn] if eqn.primitive.name == "jit" and (
            [*map(id, eqn.invars), *map(id, eqn.outvars)]
            == [*map(id, jaxpr.invars), *map(id, jaxpr.outvars)]
        ):
            return eqn
    return None


def refuse_jaxlib_kernels(kernels: Sequence[str], allowed: Collection[str | None] = ()) -> None:
    if missing := [kernel for kernel in kernels if kernel not in allowed]:
        raise ConversionError(
            f"the program calls kernels that only jaxlib has: {', '.join(missing)}. If it was "
            "exported earlier, convert its Python function instead, which needs none of them."
        )


def _for_enough_devices(
    shardings: Shardings | None, callees: Sequence[jax.export.Exported], jaxpr: core.Jaxpr
) -> Shardings | None:
    """JAX calls an Exported only from a program for as many devices. They need not exist."""
    count = max((callee.nr_devices for callee in callees), default=1)
    if count == 1 or any(map(any, shardings or ())) or not jax.sharding.get_abstract_mesh().empty:
        return shardings
    mesh = jax.sharding.AbstractMesh((count,), ("devices",), (jax.sharding.AxisType.Auto,))
    replicated = jax.NamedSharding(mesh, jax.P())
    return Shardings((None,) * len(jaxpr.in_avals), (replicated,) * len(jaxpr.out_avals))


def _platforms_and_checks(
    callees: Sequence[jax.export.Exported], target: Target
) -> tuple[Sequence[str], list[jax.export.DisabledSafetyCheck]]:
    """The target's settings, adapted to any `jax.export.Exported` that the program calls."""
    platforms = target.platforms
    checks = list(target.disabled_checks)
    for callee in callees:
        checks += callee.disabled_safety_checks
        if platforms is None or _ANY_PLATFORM not in callee.disabled_safety_checks:
            shared = [name for name in platforms or () if name in callee.platforms]
            platforms = shared or platforms or callee.platforms
    return platforms or [jax.export.default_export_platform()], list(dict.fromkeys(checks))
