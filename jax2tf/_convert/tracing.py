"""Traces a function for the arguments of one call, and remembers the result.

The caches follow `jax.jit`: they are keyed on the function's identity, the arguments' structure and
types, and JAX's configuration, and `jax.clear_caches()` empties them.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import tensorflow as tf

from .._base.containers import untracked
from .._base.dtypes import physical_shape, to_jax, to_tf
from .._base.embedded import TfState
from .._base.jaxprs import argument_specs
from .._base.shapes import check_shapes, specs_per_leaf, symbolic_shapes
from .._compat.jax import exports
from .._compat.jax.high_level import expanded
from .._compat.tensorflow import tf_runtime
from .._compat.tensorflow.tracking import track_in_current_save
from .arguments import Invalid, Kind, Operand, Static
from .computation import Computation, ComputationOptions
from .parameters import Parameters

CACHE_SIZE = 256
# TensorFlow never frees what XLA compiled, so it gets only this many eager shapes of a function.
MAX_EAGER_COMPILATIONS = 32
# Once this many functions have died and left their compilations behind, it gets no new ones.
MAX_DEAD_FUNCTIONS = 16
_given_to_tensorflow: list[weakref.ref[set[Hashable]]] = []


class Settings(NamedTuple):
    """The arguments of `convert`, in hashable form."""

    options: ComputationOptions
    shape_specs: tuple[Any, ...]
    shape_tree: Any
    constraints: tuple[str, ...]


class Traced(NamedTuple):
    computation: Computation
    out_tree: Any
    state: TfState | None  # what the function's `call_tf` calls read and write

    def __call__(self, args: list[tf.Tensor]) -> list[tf.Tensor]:
        if self.state is None:
            return self.computation(args)
        if tf_runtime.is_saving():
            track_in_current_save(self.state.variables)
        results = self.computation([*args, *self.state.read()])
        self.state.write(results[self.out_tree.num_leaves :])
        return results[: self.out_tree.num_leaves]


class Plan(NamedTuple):
    """How to run a call."""

    traced: Traced
    names: list[str]
    avals: list[Any]
    casts: list[int]  # the tensors whose dtype is wider than JAX's
    is_checked: bool  # whether the shapes were all known, and so are checked already


class ExportedFunction:
    """Gives a `jax.export.Exported`, which compares by value, an identity to be cached under."""

    def __init__(self, exported: jax.export.Exported) -> None:
        self.exported = exported
        self.__name__ = exported.fun_name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        exported: Any = self.exported
        leaves, tree = jax.tree.flatten((args, kwargs))

        def call(*leaves: Any) -> Any:
            args, kwargs = jax.tree.unflatten(tree, leaves)
            return exported.call(*args, **kwargs)

        arguments, results = exports.boundary_shardings(exported)
        if exported.in_tree != tree or not any([*arguments, *results]):
            return call(*leaves)
        out_shardings = exported.out_tree.unflatten(results)
        return jax.jit(call, in_shardings=tuple(arguments), out_shardings=out_shardings)(*leaves)


@exports.weakref_lru_cache(maxsize=CACHE_SIZE, trace_context_in_key=False)
def parameters_of(fn: Callable[..., Any]) -> Parameters:
    return Parameters(fn)


def name_of(fn: Callable[..., Any]) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)


@exports.weakref_lru_cache(maxsize=CACHE_SIZE)
def plan_call(
    fn: Callable[..., Any],
    settings: Settings,
    tree: Any,
    kinds: tuple[Kind, ...],
    is_eager: bool,
    config: Hashable,  # only part of the cache's key
) -> Plan:
    args, kwargs = tree.unflatten(range(len(kinds)))
    all_names = parameters_of(fn).leaf_names(args, kwargs)
    for name, kind in zip(all_names, kinds):
        if isinstance(kind, Invalid):
            raise _not_an_array(name, kind.type.__name__)
    specs = specs_per_leaf(_shape_specs(fn, settings, len(args), is_eager), args)
    specs += [None] * (len(kinds) - len(specs))  # keyword arguments have none
    inputs = [entry for entry in zip(all_names, kinds, specs) if isinstance(entry[1], Operand)]
    names, operands, specs = (list(column) for column in zip(*inputs)) if inputs else ([], [], [])
    if isinstance(fn, ExportedFunction) and tree == fn.exported.in_tree and not any(specs):
        avals = _exported_avals(fn.exported, names, operands)
    else:
        shapes = symbolic_shapes(names, [x.shape for x in operands], specs, settings.constraints)
        avals = list(map(_aval, names, operands, shapes))

    options = settings.options
    known = _known_tensors(operands, avals)
    if known is not None:
        check_shapes(names, avals, known, ask_jax=any(specs))
        if is_eager and _has_compiled_enough(fn, options, (tree, kinds)):
            options = options._replace(eager_in_jax=True)
        # JAX takes symbolic sizes to be positive, so an empty input gets a trace of its own.
        sizes = (pair for a, x in zip(avals, operands) for pair in zip(a.shape, x.shape or ()))
        is_empty = any(size == 0 and jax.export.is_symbolic_dim(dim) for dim, size in sizes)
        if options.eager_in_jax or (is_empty and not isinstance(fn, ExportedFunction)):
            avals = [aval.update(shape=x.shape) for aval, x in zip(avals, operands)]

    statics = tuple(kind if isinstance(kind, Static) else None for kind in kinds)
    traced = _trace(fn, options, tree, statics, _ByText(avals, settings.constraints), config)
    casts = [i for i, x in enumerate(operands) if _tf_dtype(x) != to_tf(avals[i].dtype)]
    return Plan(traced, names, avals, casts, known is not None)


def _shape_specs(fn: Callable[..., Any], settings: Settings, count: int, is_eager: bool) -> Any:
    """`polymorphic_shapes`, extended over arguments that tf.function made positional."""
    specs = settings.shape_tree.unflatten(settings.shape_specs)
    in_function = not is_eager or tf.config.functions_run_eagerly()
    if in_function and type(specs) in (list, tuple) and count <= len(parameters_of(fn).positional):
        return (*specs, *[None] * (count - len(specs)))
    return specs


def _not_an_array(name: str, kind: str) -> TypeError:
    return TypeError(
        f"Argument '{name}' of type {kind} is not a valid JAX type. Pass tensors, arrays, numbers, "
        "bools, strings or pytrees of them, and bind anything else with functools.partial."
    )


def _tf_dtype(operand: Operand) -> tf.DType:
    return operand.dtype if isinstance(operand.dtype, tf.DType) else to_tf(operand.dtype)


def _aval(name: str, operand: Operand, shape: Sequence[Any]) -> Any:
    try:
        dtype = to_jax(operand.dtype)
    except TypeError:
        raise _not_an_array(name, f"tf.{operand.dtype.name}") from None
    return jax.core.ShapedArray(tuple(shape), dtype, weak_type=operand.weak_type)


def _exported_avals(
    exported: jax.export.Exported, names: Sequence[str], operands: Sequence[Operand]
) -> list[Any]:
    for name, operand, aval in zip(names, operands, exported.in_avals, strict=True):
        dtype, wanted = _tf_dtype(operand), to_tf(aval.dtype)
        if wanted not in (dtype, to_tf(_aval(name, operand, ()).dtype)) and not (
            operand.weak_type and (dtype.is_integer or not wanted.is_integer)
        ):
            raise TypeError(f"input '{name}' is {dtype.name}, but the model expects {wanted.name}.")
    return list(exported.in_avals)


def _known_tensors(operands: Sequence[Operand], avals: Sequence[Any]) -> list[Any] | None:
    """Stand-ins for the tensors, if their shapes are all known."""
    if any(x.shape is None or None in x.shape for x in operands):
        return None
    return [
        tf.TensorSpec(x.shape if isinstance(x.dtype, tf.DType) else physical_shape(x))
        for x in operands
    ]


@exports.weakref_lru_cache(maxsize=None, trace_context_in_key=False)
def _compiled_by_tensorflow(fn: Callable[..., Any]) -> set[Hashable]:
    return set()


def _has_compiled_enough(
    fn: Callable[..., Any], options: ComputationOptions, call: Hashable
) -> bool:
    here = jax.export.default_export_platform()
    platforms = fn.exported.platforms if isinstance(fn, ExportedFunction) else None
    if options.backend != "xla" or here not in (options.target.platforms or platforms or [here]):
        return False
    compiled = _compiled_by_tensorflow(fn)
    if not compiled:
        if sum(calls() is None for calls in _given_to_tensorflow) >= MAX_DEAD_FUNCTIONS:
            return True
        _given_to_tensorflow.append(weakref.ref(compiled))
    if len(compiled) < MAX_EAGER_COMPILATIONS:
        compiled.add(hash(call))
    return hash(call) not in compiled


class _ByText:
    """Abstract values that compare by their text, since each parse has its own symbolic scope."""

    def __init__(self, avals: Sequence[Any], constraints: tuple[str, ...]) -> None:
        self.avals = avals
        self._key = (constraints, *((str(a.shape), a.dtype, a.weak_type) for a in avals))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByText) and self._key == other._key


@exports.weakref_lru_cache(maxsize=CACHE_SIZE)
def _trace(
    fn: Callable[..., Any],
    options: ComputationOptions,
    tree: Any,
    statics: tuple[Static | None, ...],
    inputs: _ByText,
    config: Hashable,
) -> Traced:
    @functools.wraps(fn, updated=())  # JAX's own errors then use the author's names
    def with_statics(*args: Any, **kwargs: Any) -> Any:
        arrays = iter(jax.tree.leaves((args, kwargs)))
        args, kwargs = tree.unflatten(next(arrays) if s is None else s.value for s in statics)
        return untracked(fn(*args, **kwargs))

    def flat(*arrays: Any) -> list[Any]:
        return jax.tree.leaves(with_statics(*arrays))

    specs = iter(argument_specs(inputs.avals))
    args, kwargs = tree.unflatten(next(specs) if s is None else None for s in statics)
    # An Exported may have been made with 64-bit types.
    declared = (
        (*fn.exported.in_avals, *fn.exported.out_avals) if isinstance(fn, ExportedFunction) else ()
    )
    wide = any(to_jax(aval.dtype) != aval.dtype for aval in declared)
    with jax.enable_x64(wide or jax.config.jax_enable_x64):
        jaxpr, result = jax.make_jaxpr(with_statics, return_shape=True)(*args, **kwargs)
        if state := TfState.of(expanded(jaxpr)):
            jaxpr = state.trace(flat, argument_specs(inputs.avals))
        computation = Computation(jaxpr, options, name=name_of(fn))
    return Traced(computation, jax.tree.structure(result), state)
