"""Carrying facts about rows through a TensorFlow graph, with its calls, loops and branches."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from jax2tf._base.graphs.effects import Kind, kind
from jax2tf._base.graphs.walk import BRANCHES, CALLS, LOOPS, bodies, walk

from ..facts import (
    SHARED,
    UNKNOWN,
    Fact,
    Rows,
    either,
    first_mixed,
    moved,
    settled,
    unless_mixed,
)
from . import axes, map_fn, ragged, ragged_slices, sizes
from .step import Step

_SPECIAL_RULES = (sizes.RULES, ragged.RULES, ragged_slices.RULES, map_fn.RULES)
_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "ReadFile")
_WITHOUT_INFLUENCE = ("Assert", "PrintV2")


def follow(
    concrete: tf.types.experimental.ConcreteFunction, facts: Sequence[Fact], role: str
) -> list[Fact]:
    """The facts of a concrete function's results. What it captures is shared."""
    graph = concrete.graph
    results = len(concrete.structured_outputs)
    for op in walk(graph):
        # What one op stores, any other may read, with no tensor between them.
        if op.type not in (*_READS, *_WITHOUT_INFLUENCE) and _keeps_state(op):
            return [Step(op, [], role).mixed("may keep state between rows or calls")] * results
    captured = [SHARED] * (len(graph.inputs) - len(facts))
    return _run(graph, [*facts, *captured], role)[:results]


def _keeps_state(op: tf.Operation) -> bool:
    return op.type.startswith(("TensorArray", "Stack")) or kind(op) in (Kind.VARIABLE, Kind.OPAQUE)


def _run(graph: tf.Graph, facts: Sequence[Fact], role: str) -> list[Fact]:
    known = {tensor.name: fact for tensor, fact in zip(graph.inputs, facts, strict=True)}
    for op in graph.get_operations():
        if op.outputs and op.outputs[0].name not in known:
            step = Step(op, [known[tensor.name] for tensor in op.inputs], role)
            results = _results(step)
            if not isinstance(results, list):
                results = [results] * len(op.outputs)
            for tensor, fact in zip(op.outputs, results):
                is_fixed = isinstance(fact, Rows) and tensor.shape[fact.axis] is not None
                known[tensor.name] = step.mixed("takes one batch size only") if is_fixed else fact
    return [known[tensor.name] for tensor in graph.outputs]


def _results(step: Step) -> Fact | list[Fact]:
    op = step.op
    if op.type in ("Identity", "IdentityN"):
        return list(step.facts)
    if op.type in CALLS:
        return _run(bodies(op)[0][0], step.facts, step.role)
    if op.type in BRANCHES:
        return _branch(step)
    if op.type in LOOPS:
        return _loop(step)
    if kind(op) is Kind.RANDOM:
        return step.mixed("draws new random numbers on each call")
    if all(fact == SHARED for fact in step.facts):
        return SHARED
    for rules in _SPECIAL_RULES:
        if op.type in rules and (results := rules[op.type](step)):
            return results
    if mixed := first_mixed(step.facts):
        return mixed
    if op.type not in axes.RULES:
        return step.mixed(UNKNOWN)
    return moved(step.facts, functools.partial(axes.RULES[op.type], step)) or step.mixed()


def _branch(step: Step) -> Fact | list[Fact]:
    if step.facts[0] != SHARED:
        return first_mixed(step.facts) or step.mixed()
    branches = [_run(body, step.facts[1:], step.role) for body, _ in bodies(step.op)]
    return [either(facts, step.mixed()) for facts in zip(*branches)]


def _loop(step: Step) -> list[Fact]:
    (condition, _), (body, _) = bodies(step.op)
    if facts := map_fn.facts_in_step(step, condition, body):
        return map_fn.facts_after(step, _run(body, facts, step.role))

    def advance(carry: Sequence[Fact]) -> list[Fact]:
        (goes_on,) = _run(condition, carry, step.role)
        if goes_on == SHARED:
            return _run(body, carry, step.role)
        return [unless_mixed(goes_on, step.mixed())] * len(carry)

    return settled(step.facts, advance, step.mixed())
