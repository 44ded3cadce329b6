"""A model as one flat, pure jaxpr whose leading arguments are all of its weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jax2tf._base.embedded import embedded_functions
from jax2tf._base.errors import ConversionError
from jax2tf._base.jaxprs import CUSTOM_RULES, argument_specs, equations
from jax2tf._base.rerun import replaceable_constants, rerun
from jax2tf._base.types import PyTree
from jax2tf._compat.jax.high_level import expanded
from jax2tf._convert import TracedFunction, trace
from jax2tf._convert.open_sizes import expanded_or_located
from jax2tf.primitives.ir.graph import Graph, Value, from_jaxpr

from .parameters import Parameter, as_stored, is_array
from .pure_model import PureModel
from .stage import refuse_unsavable


@dataclasses.dataclass(frozen=True)
class TracedModel(TracedFunction):
    """`jaxpr` maps (*parameters, *inputs, *TF state) to (*outputs, *written, *new TF state)."""

    parameters: list[Parameter]
    written: list[Parameter]

    @property
    def layout(self) -> Any:
        return self.out_tree, self.written

    def split[T](self, results: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The outputs, the new values of `written`, and those of the TensorFlow variables."""
        first = self.out_tree.num_leaves
        second = first + len(self.written)
        return list(results[:first]), list(results[first:second]), list(results[second:])


def trace_model(model: PureModel, args: tuple[PyTree[jax.ShapeDtypeStruct], ...]) -> TracedModel:
    given = model.parameters
    written: list[Parameter] = []

    def fn(weights: list[jax.Array], *args: PyTree) -> tuple[PyTree, list[jax.Array]]:
        before = {parameter: parameter.restored(x) for parameter, x in zip(given, weights)}
        outputs, after = model.apply(before, args)
        if not jax.tree.leaves(outputs):
            raise ConversionError("fn returns no arrays, so the model would have no outputs.")
        written[:] = [p for p in given if after[p] is not before[p]]
        return jax.tree.map(_output, outputs), [_next_value(p, after[p]) for p in written]

    traced = trace(fn, ([p.spec for p in given], *args), {}, discharge=model.has_refs)
    for function in embedded_functions(expanded_or_located(traced.jaxpr)):
        refuse_unsavable(function.concrete.graph, f"call_tf({function.name})")
    return TracedModel(traced.jaxpr, traced.out_tree.children()[0], traced.tf_state, given, written)


def _output(leaf: Any) -> jax.Array:
    is_number = isinstance(leaf, int | float | complex) or jax.export.is_symbolic_dim(leaf)
    if not (is_array(leaf) or is_number):
        raise ConversionError(
            f"fn returns a {type(leaf).__name__}, but a JAX function can return only "
            "arrays, in pytrees. Make strings in postprocess."
        )
    return as_stored(leaf)


def _next_value(parameter: Parameter, value: jax.Array) -> jax.Array:
    value = jax.numpy.asarray(as_stored(value))
    if value.shape != parameter.value.shape:
        raise ConversionError(
            f"a call changes the shape of the state '{parameter.name}' from "
            f"{parameter.value.shape} to {value.shape}, but a variable keeps its shape. "
            "Make it an input and an output instead."
        )
    return value.astype(parameter.value.dtype)


def with_all_weights(first: TracedModel, model: PureModel) -> TracedModel:
    """Adds the closed-over weights, and drops the arguments and the state that are of no use."""
    given = first.parameters
    uses = model.closed_over.identify(replaceable_constants(first.jaxpr))
    needed, written = _in_use(first)
    parameters = list(dict.fromkeys([*needed, *(use.parameter for use in uses.values())]))
    if parameters == given and written == first.written and not uses:
        return first

    def fn(weights: list[jax.Array], operands: list[jax.Array]) -> list[jax.Array]:
        values = dict(zip(parameters, weights))
        constants = {key: use.constant(values[use.parameter]) for key, use in uses.items()}
        # Only dead code reads the dropped ones.
        arrays = [values[p] if p in values else jax.numpy.zeros_like(p.spec) for p in given]
        results = rerun(first.jaxpr, [*arrays, *operands], {}, constants=constants)
        outputs, state, tf_state = first.split(results)
        return [*outputs, *(x for p, x in zip(first.written, state) if p in written), *tf_state]

    operands = argument_specs(first.jaxpr.in_avals[len(given) :])
    jaxpr = jax.make_jaxpr(fn)([parameter.spec for parameter in parameters], operands)
    return dataclasses.replace(first, jaxpr=jaxpr, parameters=parameters, written=written)


def _in_use(traced: TracedModel) -> tuple[list[Parameter], list[Parameter]]:
    """The parameters to save, and those among them that a call really changes."""
    if not traced.written and all(p.origin == "given" for p in traced.parameters):
        return traced.parameters, []
    graph = from_jaxpr(expanded(traced.jaxpr))
    before = dict(zip(traced.parameters, graph.inputs))
    outputs, new_values, tf_values = traced.split(graph.outputs)
    # A nested transformation hands back even the weights that it only read.
    changed = {p: new for p, new in zip(traced.written, new_values) if new is not before[p]}
    # A seed that only advances matters if it is read. One that is set anew serves other signatures.
    state = {
        p: new
        for p, new in changed.items()
        if p.origin != "seed" or before[p] not in _needed_for(graph, [new])
    }
    live = _needed_for(graph, [*outputs, *tf_values, *state.values()])
    # The backward pass of a custom derivative may read a weight that the results do not.
    read = dict(zip(traced.parameters, _read_by_derivatives(traced.jaxpr)))
    live |= {before[p] for p in traced.parameters if read[p] and p.origin != "seed"}
    needed = [
        p for p in traced.parameters if p.origin == "given" or before[p] in live or p in state
    ]
    return needed, [parameter for parameter in needed if parameter in changed]


def _read_by_derivatives(jaxpr: core.Jaxpr) -> list[bool]:
    """For each argument, whether a custom derivative may depend on it."""
    live: set[Any] = set()
    for eqn in reversed(jaxpr.eqns):
        inner = equations(*core.jaxprs_in_params(eqn.params))
        is_custom = any(e.primitive.name in CUSTOM_RULES for e in (eqn, *inner))
        if is_custom or not live.isdisjoint(eqn.outvars):
            live.update(var for var in eqn.invars if not isinstance(var, core.Literal))
    return [var in live for var in jaxpr.invars]


def _needed_for(graph: Graph, results: Sequence[Value]) -> set[Value]:
    live = set(results)
    for node in reversed(graph.nodes):
        if node.has_effects or not live.isdisjoint(node.outputs):
            live.update(node.reads())
    return live
