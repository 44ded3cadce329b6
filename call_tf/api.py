"""`call_tf`: from a TensorFlow callable on pytrees to the primitive."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax2tf._base import embedded
from jax2tf._base.graphs.effects import Kind
from jax2tf._base.types import PyTree
from jax2tf._compat.jax.primitives import is_concrete, is_staging

from .eager import call_eagerly, call_on_tape
from .primitive import ORDERED, UNORDERED, call, call_p, inferred_effect
from .state import explicit
from .tracing.callee import Callee, flatten_arguments
from .tracing.function import TfFunction
from .types import Array, Effect


def call_tf(
    callable_tf: Callable[..., PyTree],
    has_side_effects: bool | None = None,
    ordered: bool = False,
    output_shape_dtype: PyTree = ...,
    call_tf_graph: bool = False,
) -> Callable[..., PyTree]:
    """Makes a TensorFlow function callable from JAX, under any transformation.

    Outside transformations the function runs eagerly. Under them it is traced on each call,
    then compiled into the JAX program or, where XLA can't do that faithfully, called on the
    host. Variables that it captures stay live.

    Args:
      callable_tf: takes and returns pytrees of tensors. Keyword arguments that are Python
        booleans or strings reach it unchanged.
      has_side_effects: whether JAX must keep a call whose results are unused. By default, that
        is inferred from the function's stateful ops.
      ordered: run in program order with other ordered calls. Calls that use variables always do.
      output_shape_dtype: the results' pytree, with leaves that have `.shape` and `.dtype`. Needed
        only if the shapes depend on the data. `None` declares that the function returns `None`.
      call_tf_graph: under `convert`, keep the function as a TensorFlow graph, not as HLO.

    Returns:
      A JAX function with the same arguments and results, as pytrees of arrays.

    Raises:
      TypeError: if `callable_tf` is not callable, or is called on something other than numbers.
      ShapeError: from a call whose results differ from `output_shape_dtype`, or from a call under
        `jit` whose results' shapes are neither declared nor inferred.
      ConversionError: from a derivative that TensorFlow lacks, or from `jax.export` of a function
        that needs TensorFlow at run time.

    Example:
      >>> energy = jax2tf.call_tf(lambda x: tf.reduce_sum(tf.sin(x)))
      >>> slopes = jax.jit(jax.vmap(jax.grad(energy)))(jnp.ones((4, 3)))
    """
    if not callable(callable_tf):
        raise TypeError(f"call_tf needs a callable, but got {type(callable_tf).__name__}")
    callee = Callee(callable_tf, output_shape_dtype)

    def effect_of(function: TfFunction) -> Effect:
        if ordered:
            return ORDERED
        if has_side_effects is False:
            return None
        if has_side_effects or call_tf_graph:
            return inferred_effect(function) or UNORDERED
        return inferred_effect(function)

    def called(*args: PyTree, **kwargs: PyTree) -> PyTree:
        arrays, layout = flatten_arguments(args, kwargs)
        flat_call = callee.flat(layout)
        if not is_staging():
            return callee.unflatten(call_eagerly(flat_call, arrays), flat_call.tree)
        try:
            function, tree = callee.traced(layout, arrays)
        except Exception:
            # Python code that looks at values can't be traced, but eager `grad` has the values.
            if not all(map(is_concrete, [jnp.zeros(()) + 0, *arrays])):
                raise
            return callee.unflatten(call_on_tape(flat_call, arrays), flat_call.tree)
        return callee.unflatten(_bind(function, arrays, effect_of, call_tf_graph), tree)

    # A module's or a layer's attributes are not the wrapper's.
    return functools.update_wrapper(called, callable_tf, updated=())


def _bind(
    function: TfFunction,
    arrays: Sequence[Array],
    effect_of: Callable[[TfFunction], Effect],
    graph: bool,
) -> list[jax.Array]:
    """Calls the function. Inside `convert`, its state comes from refs and goes back to them."""
    refs = embedded.bound_refs()
    if refs is None or not (function.variables or function.is_random):
        return call(function, arrays, effect_of(function), graph)
    results, changes = call_with_state(
        function, arrays, lambda key: refs[key][...], effect_of, graph
    )
    for key, value in changes.items():
        refs[key][...] = value
    return results


def call_with_state(
    function: TfFunction,
    arrays: Sequence[Array],
    read: Callable[[int | str], jax.Array],
    effect_of: Callable[[TfFunction], Effect],
    graph: bool = False,
) -> tuple[list[jax.Array], dict[int | str, jax.Array]]:
    """The results, and the state that changed. The keys are the variables' ids, and "seed"."""
    state = [read(id(variable)) for variable in function.variables]
    changes: dict[int | str, jax.Array] = {}
    if function.is_random:
        state.append(read("seed"))
        changes["seed"] = state[-1] + np.array([0, 1], np.int32)
    pure = explicit.explicit(function)
    results = call(pure, [*arrays, *state], effect_of(pure), graph)
    count = len(function.out_dtypes)
    changes.update(zip(map(id, function.written), results[count:]))
    return results[:count], changes


def _call_silently(
    *arrays: Array, function: TfFunction, effect: Effect, graph: bool
) -> list[jax.Array]:
    """The call as the gradient of a converted function repeats it."""
    if Kind.OPAQUE in function.summary.kinds and not function.repeatable:
        function = explicit.silenced(function, may_rerun=effect is None)
        effect = effect and inferred_effect(function)
    return call(function, arrays, effect, graph)


embedded.SILENCED[call_p.name] = _call_silently
