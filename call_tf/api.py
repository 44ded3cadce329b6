"""`call_tf`: from a TensorFlow callable on pytrees to the primitive."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax2tf._base import embedded
from jax2tf._base.graphs.effects import Kind
from jax2tf._compat.jax.primitives import is_concrete, is_staging

from .primitive import ORDERED, UNORDERED, call, call_p, inferred_effect
from .state import explicit
from .tracing.callee import Callee, Default, flatten_arguments
from .tracing.eager import call_eagerly, call_on_tape
from .tracing.function import TfFunction


def call_tf(
    callable_tf: Callable[..., Any],
    has_side_effects: bool | None = None,
    ordered: bool = False,
    output_shape_dtype: Any = Default.INFER,
    call_tf_graph: bool = False,
) -> Callable[..., Any]:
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
    """
    if not callable(callable_tf):
        raise TypeError(f"call_tf needs a callable, but got {type(callable_tf).__name__}")
    callee = Callee(callable_tf, output_shape_dtype)

    def effect_of(function: TfFunction) -> Any:
        if ordered:
            return ORDERED
        if has_side_effects is None and not call_tf_graph:
            return inferred_effect(function)
        return None if has_side_effects is False else inferred_effect(function) or UNORDERED

    def called(*args: Any, **kwargs: Any) -> Any:
        arrays, layout = flatten_arguments(args, kwargs)
        flat_fn = functools.partial(callee.call_flat, layout)
        if not is_staging():
            return callee.unflatten(*call_eagerly(flat_fn, arrays))
        try:
            function, tree = callee.traced(layout, arrays)
        except Exception:
            # Python code that looks at values can't be traced, but eager `grad` has the values.
            if not all(map(is_concrete, [jnp.zeros(()) + 0, *arrays])):
                raise
            return callee.unflatten(*call_on_tape(flat_fn, arrays))
        return callee.unflatten(_bind(function, arrays, effect_of, call_tf_graph), tree)

    # A module's or a layer's attributes are not the wrapper's.
    return functools.update_wrapper(called, callable_tf, updated=())


def _bind(
    function: TfFunction, arrays: Sequence[Any], effect_of: Callable[[TfFunction], Any], graph: bool
) -> list[Any]:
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
    arrays: Sequence[Any],
    read: Callable[[int | str], Any],
    effect_of: Callable[[TfFunction], Any],
    graph: bool = False,
) -> tuple[list[Any], dict[int | str, Any]]:
    """The results, and the state that changed. The keys are the variables' ids, and "seed"."""
    state = [read(id(variable)) for variable in function.variables]
    changes: dict[int | str, Any] = {}
    if function.is_random:
        state.append(read("seed"))
        changes["seed"] = state[-1] + np.array([0, 1], np.int32)
    pure = explicit.explicit(function)
    results = call(pure, [*arrays, *state], effect_of(pure), graph)
    count = len(function.out_dtypes)
    changes.update(zip(map(id, function.written), results[count:]))
    return results[:count], changes


def _call_silently(*arrays: Any, function: TfFunction, effect: Any, graph: bool) -> list[Any]:
    if Kind.OPAQUE in function.summary.kinds and not function.repeatable:
        function = explicit.silenced(function, may_rerun=effect is None)
        effect = effect and inferred_effect(function)
    return call(function, arrays, effect, graph)


embedded.SILENCED[call_p.name] = _call_silently
