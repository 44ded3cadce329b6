"""A model as one flat, pure jaxpr whose leading arguments are all of its weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jax2tf._base.embedded import TfState
from jax2tf._base.errors import ConversionError
from jax2tf._base.jaxprs import CUSTOM_RULES, argument_specs, equations, refuse_callbacks
from jax2tf._compat.jax.high_level import expanded
from jax2tf._compat.jax.primitives import discharge_refs
from jax2tf.primitives.ir.graph import Graph, Value, from_jaxpr

from .closed_over import Substitution, constants
from .parameters import Parameter, is_array
from .pure_model import PureModel


@dataclasses.dataclass(frozen=True)
class TracedModel:
    """`jaxpr` maps (*parameters, *inputs, *TF state) to (*outputs, *written, *new TF state)."""

    jaxpr: core.Jaxpr
    parameters: list[Parameter]
    written: list[Parameter]
    out_tree: Any
    tf_state: TfState | None

    def split(self, results: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """The outputs, the new values of `written`, and those of the TensorFlow variables."""
        first = self.out_tree.num_leaves
        second = first + len(self.written)
        return list(results[:first]), list(results[first:second]), list(results[second:])


def trace(model: PureModel, args: tuple[Any, ...]) -> TracedModel:
    """Traces `model` on a tuple of pytrees of `jax.ShapeDtypeStruct`, as `jax.jit` would."""
    inputs, in_tree = jax.tree.flatten(args)
    given = model.parameters
    out_tree: Any = None
    assigned: list[Parameter] = []

    def flat(*operands: Any) -> list[Any]:
        nonlocal out_tree, assigned
        before = [parameter.restored(x) for parameter, x in zip(given, operands)]
        outputs, after = model.apply(before, jax.tree.unflatten(in_tree, operands[len(given) :]))
        leaves, out_tree = jax.tree.flatten(outputs)
        _check_outputs(leaves)
        changes = {
            p: new for p, old, new in zip(given, before, after, strict=True) if new is not old
        }
        assigned = list(changes)
        return [*map(Parameter.stored, leaves), *map(_next_value, changes, changes.values())]

    specs = [*(parameter.spec for parameter in given), *inputs]
    jaxpr = jax.make_jaxpr(flat)(*specs)
    if tf_state := TfState.of(jaxpr):
        jaxpr = tf_state.trace(flat, specs)
    elif model.has_refs:
        jaxpr = discharge_refs(jaxpr)
    _refuse_effects(jaxpr)
    return TracedModel(jaxpr, given, assigned, out_tree, tf_state)


def _check_outputs(leaves: Sequence[Any]) -> None:
    for leaf in leaves:
        is_number = isinstance(leaf, int | float | complex) or jax.export.is_symbolic_dim(leaf)
        if not (is_array(leaf) or is_number):
            raise ConversionError(
                f"fn returns a {type(leaf).__name__}, but a JAX function can return only "
                "arrays, in pytrees. Make strings in postprocess."
            )
    if not leaves:
        raise ConversionError("fn returns no arrays, so the model would have no outputs.")


def _next_value(parameter: Parameter, value: Any) -> Any:
    value = jax.numpy.asarray(Parameter.stored(value))
    if value.shape != parameter.value.shape:
        raise ConversionError(
            f"a call changes the shape of the state '{parameter.name}' from "
            f"{parameter.value.shape} to {value.shape}, but a variable keeps its shape. "
            "Make it an input and an output instead."
        )
    return value.astype(parameter.value.dtype)


def _refuse_effects(jaxpr: core.Jaxpr) -> None:
    refuse_callbacks(jaxpr, "a SavedModel")
    if any(isinstance(c, jax.Ref) for c in constants(jaxpr, keep_derivatives=False)):
        raise ConversionError(
            "fn uses a jax.Ref that save cannot reach, such as one inside a jitted closure. "
            "Pass it in params."
        )


def with_all_weights(first: TracedModel, model: PureModel) -> TracedModel:
    """Adds the closed-over weights, and drops the arguments and the state that are of no use."""
    given, outputs = first.parameters, first.out_tree.num_leaves
    uses = model.closed_over.identify(list(constants(first.jaxpr, keep_derivatives=True)))
    needed, written = _in_use(first)
    parameters = list(dict.fromkeys([*needed, *(use.parameter for use in uses.values())]))
    if parameters == given and written == first.written and not uses:
        return first

    def flat(*operands: Any) -> list[Any]:
        values = dict(zip(parameters, operands))
        hoisted = {
            key: use.parameter.restored(value.T if use.transposed else value)
            for key, use in uses.items()
            for value in [values[use.parameter]]
        }
        # Only dead code reads the dropped ones.
        arrays = [values[p] if p in values else jax.numpy.zeros_like(p.spec) for p in given]
        results = Substitution(hoisted).run(first.jaxpr, *arrays, *operands[len(parameters) :])
        new = dict(zip(first.written, results[outputs:]))
        return [*results[:outputs], *(new[p] for p in written), *first.split(results)[2]]

    rest = argument_specs(first.jaxpr.in_avals[len(given) :])
    jaxpr = jax.make_jaxpr(flat)(*(parameter.spec for parameter in parameters), *rest)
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
        if p.origin != "seed" or before[p] not in needed_for(graph, [new])
    }
    live = needed_for(graph, [*outputs, *tf_values, *state.values()])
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
        inner = (e for body in core.jaxprs_in_params(eqn.params) for e in equations(body))
        is_custom = any(e.primitive.name in CUSTOM_RULES for e in (eqn, *inner))
        if is_custom or not live.isdisjoint(eqn.outvars):
            live.update(var for var in eqn.invars if not isinstance(var, core.Literal))
    return [var in live for var in jaxpr.invars]


def needed_for(graph: Graph, results: Sequence[Value]) -> set[Value]:
    live = set(results)
    for node in reversed(graph.nodes):
        if node.has_effects or not live.isdisjoint(node.outputs):
            live.update(node.reads())
    return live
