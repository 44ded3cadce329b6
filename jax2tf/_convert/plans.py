"""Plans a call of a converted function from the kinds of its arguments, and remembers the plan.

The caches follow `jax.jit`: they are keyed on the function's identity, the arguments' structure and
types, and JAX's configuration, and `jax.clear_caches()` empties them.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import tensorflow as tf

from .._base.containers import untracked
from .._base.dtypes import narrow, to_tf
from .._base.embedded import TfState
from .._base.errors import ConversionError, Error
from .._base.jaxprs import argument_specs
from .._base.shapes import check_shapes, specs_per_leaf, symbolic_shapes
from .._base.types import PyTree, Shape, Tensors
from .._compat.jax.exports import weakref_lru_cache
from .._compat.jax.high_level import expanded
from .._compat.tensorflow import tf_runtime
from .._compat.tensorflow.tracking import track_in_current_save
from .arguments import Invalid, Kind, Operand, Static, not_an_array
from .computation import Computation
from .emitter import ComputationOptions
from .exported import ExportedFunction, is_64_bit
from .open_sizes import BranchCheck, Recorder, SizeSearch, blame_open_sizes, observe
from .python_signature import PythonSignature, name_of
from .tracing import TracedFunction, trace

CACHE_SIZE = 256
# TensorFlow never frees what XLA compiled, so it gets only this many eager shapes of a function.
MAX_EAGER_COMPILATIONS = 32
# Once this many functions have died and left their compilations behind, it gets no new ones.
MAX_DEAD_FUNCTIONS = 16
_given_to_tensorflow: list[weakref.ref[set[Hashable]]] = []

python_signature = weakref_lru_cache(
    PythonSignature, maxsize=CACHE_SIZE, trace_context_in_key=False
)


class ConvertSettings(NamedTuple):
    """The arguments of `convert`, in hashable form."""

    options: ComputationOptions
    shape_specs: tuple[Any, ...]
    shape_tree: Any
    constraints: tuple[str, ...]


class Plan(NamedTuple):
    traced: TracedFunction
    computation: Computation
    names: list[str]
    avals: list[Any]
    casts: list[int]  # the tensors whose dtype is wider than JAX's
    is_checked: bool  # whether the shapes were all known, and so are checked already

    def run(self, tensors: Tensors) -> PyTree[tf.Tensor]:
        for index in self.casts:
            tensors[index] = narrow(tensors[index], self.avals[index].dtype, self.names[index])
        if not self.is_checked:
            tensors = check_shapes(self.names, self.avals, tensors)
        state, out_tree = self.traced.tf_state, self.traced.out_tree
        if state is None:
            return out_tree.unflatten(self.computation(tensors))
        if tf_runtime.is_saving():
            track_in_current_save(state.variables)
        results = self.computation([*tensors, *state.read()])
        state.write(results[out_tree.num_leaves :])
        return out_tree.unflatten(results[: out_tree.num_leaves])


@weakref_lru_cache(maxsize=CACHE_SIZE)
def plan_call(
    fn: Callable[..., PyTree],
    settings: ConvertSettings,
    tree: Any,
    kinds: tuple[Kind, ...],
    is_eager: bool,
    config: Hashable,  # only part of the cache's key
) -> Plan:
    names, operands, specs = _inputs(fn, settings, tree, kinds, is_eager)
    exported = fn.exported if isinstance(fn, ExportedFunction) else None
    if isinstance(fn, ExportedFunction) and tree == fn.exported.in_tree and not any(specs):
        avals = fn.avals_for(names, operands)
    else:
        shapes = symbolic_shapes(names, [x.shape for x in operands], specs, settings.constraints)
        avals = list(map(Operand.aval, operands, names, shapes))

    options = settings.options
    is_known = all(x.shape is not None and None not in x.shape for x in operands)
    if is_known:
        check_shapes(names, avals, [x.tensor_spec for x in operands], ask_jax=any(specs))
        if is_eager and _runs_in_xla_here(options, exported) and _has_had_enough(fn, tree, kinds):
            options = options._replace(eager_in_jax=True)
        # JAX takes symbolic sizes to be positive, so an empty input gets a trace of its own.
        sizes = (pair for a, x in zip(avals, operands) for pair in zip(a.shape, x.shape or ()))
        is_empty = any(size == 0 and jax.export.is_symbolic_dim(dim) for dim, size in sizes)
        if options.eager_in_jax or (is_empty and not exported):
            avals = [aval.update(shape=x.shape) for aval, x in zip(avals, operands)]

    statics = tuple(kind if isinstance(kind, Static) else None for kind in kinds)
    texts = tuple((str(aval.shape), aval.dtype, aval.weak_type) for aval in avals)
    # Whoever names a size in polymorphic_shapes asks for JAX's rules on comparing it.
    chose_sizes = not exported and any(
        spec is None and None in (x.shape or ()) for spec, x in zip(specs, operands)
    )
    key = _TraceKey(
        options, tree, statics, texts, settings.constraints, chose_sizes, config, avals, names
    )
    with jax.enable_x64(is_64_bit(exported)):
        traced, computation = _trace(fn, key)
    casts = [i for i, x in enumerate(operands) if x.tf_dtype != to_tf(avals[i].dtype)]
    return Plan(traced, computation, names, avals, casts, is_known)


def _inputs(
    fn: Callable[..., PyTree],
    settings: ConvertSettings,
    tree: Any,
    kinds: Sequence[Kind],
    is_eager: bool,
) -> tuple[list[str], list[Operand], list[Any]]:
    """The name, the kind and the shape's specification of each array among the arguments."""
    args, kwargs = tree.unflatten(range(len(kinds)))
    signature = python_signature(fn)
    names = signature.leaf_names(args, kwargs)
    for name, kind in zip(names, kinds):
        if isinstance(kind, Invalid):
            raise not_an_array(name, kind.type.__name__)
    given = settings.shape_tree.unflatten(settings.shape_specs)
    in_function = not is_eager or tf.config.functions_run_eagerly()
    if in_function and type(given) in (list, tuple) and len(args) <= len(signature.positional):
        # tf.function makes arguments positional that the caller passed by keyword.
        given = (*given, *[None] * (len(args) - len(given)))
    specs = dict(enumerate(specs_per_leaf(given, args)))  # keyword arguments have none
    operands = {index: kind for index, kind in enumerate(kinds) if isinstance(kind, Operand)}
    return [names[i] for i in operands], list(operands.values()), [specs.get(i) for i in operands]


def _runs_in_xla_here(options: ComputationOptions, exported: jax.export.Exported | None) -> bool:
    platforms = options.target.platforms or (exported and exported.platforms)
    is_for_here = not platforms or jax.export.default_export_platform() in platforms
    return options.backend == "xla" and is_for_here


@weakref_lru_cache(maxsize=None, trace_context_in_key=False)
def _compiled_by_tensorflow(fn: Callable[..., PyTree]) -> set[Hashable]:
    return set()


def _has_had_enough(fn: Callable[..., PyTree], *call: Hashable) -> bool:
    """Whether TensorFlow must not compile this kind of call. If it may, that is counted."""
    compiled = _compiled_by_tensorflow(fn)
    if not compiled:
        if sum(calls() is None for calls in _given_to_tensorflow) >= MAX_DEAD_FUNCTIONS:
            return True
        _given_to_tensorflow.append(weakref.ref(compiled))
    if len(compiled) < MAX_EAGER_COMPILATIONS:
        compiled.add(hash(call))
    return hash(call) not in compiled


@dataclasses.dataclass(frozen=True)
class _TraceKey:
    options: ComputationOptions
    tree: Any
    statics: tuple[Static | None, ...]
    # Each parse has its own symbolic scope, so the types compare by their text.
    aval_texts: tuple[Hashable, ...]
    constraints: tuple[str, ...]
    refuses_branches: bool
    config: Hashable
    avals: Sequence[Any] = dataclasses.field(compare=False)
    names: Sequence[str] = dataclasses.field(compare=False)


@weakref_lru_cache(maxsize=CACHE_SIZE)
def _trace(fn: Callable[..., PyTree], key: _TraceKey) -> tuple[TracedFunction, Computation]:
    @functools.wraps(fn, updated=())
    def with_statics(*args: PyTree, **kwargs: PyTree) -> PyTree:
        arrays = iter(jax.tree.leaves((args, kwargs)))
        leaves = [next(arrays) if static is None else static.value for static in key.statics]
        args, kwargs = key.tree.unflatten(leaves)
        return untracked(fn(*args, **kwargs))

    def trace_on(shapes: Sequence[Shape]) -> TracedFunction:
        specs = iter(argument_specs([a.update(shape=s) for a, s in zip(key.avals, shapes)]))
        args, kwargs = key.tree.unflatten(next(specs) if s is None else None for s in key.statics)
        return trace(with_statics, args, kwargs)

    shapes = [aval.shape for aval in key.avals]
    if key.refuses_branches:
        recorder = Recorder()
        try:
            first = observe(trace_on, shapes, recorder, with_rules=key.options.with_gradient)
        except Error:
            raise
        except Exception as error:
            blame_open_sizes(error, trace_on, key.names, shapes, recorder)
            raise
        search = SizeSearch(key.avals, [tf.TensorShape(None)] * len(shapes))
        BranchCheck(first, trace_on, key.avals, search).run()
        traced = first.traced
    else:
        traced = trace_on(shapes)
    if traced.tf_state is None and TfState.of(expanded(traced.jaxpr)):
        raise ConversionError(
            "call_tf uses a variable or random numbers within a function such as lax.custom_root, "
            "where convert cannot follow them. Make that call outside of it, and pass its result."
        )
    return traced, Computation(traced.jaxpr, key.options, name=name_of(fn))
