"""Carrying facts about rows through a jaxpr, with its loops and branches."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from jax2tf._compat.jax.checks import checkify_failures
from jax2tf._compat.jax.high_level import expanded
from jax2tf._compat.jax.jaxprs import source_line
from jax2tf.primitives.ir.graph import Graph, Node, Value, from_jaxpr
from jax2tf.primitives.standalone.recognize import is_check

from ..facts import (
    COMBINES,
    READS_POSITION,
    READS_SIZE,
    SHARED,
    UNKNOWN,
    Fact,
    Mixed,
    Rows,
    aligned,
    either,
    first_mixed,
    moved,
    settled,
    short,
    unless_mixed,
)
from ..in_tf import graph as tf_graph
from . import row_numbers
from .axes import RULES
from .conditions import is_any_of_rows
from .layouts import Batch, regrouped, reshaped

# These parameters only spell out the results' shapes, which are checked.
_SHAPES = ("shape", "new_sizes", "sizes", "slice_sizes", "limit_indices")
_REGROUP = {"concatenate": "dimension", "split": "axis"}
_IDEMPOTENT = ("reduce_or", "reduce_and", "reduce_max", "reduce_min")
_CHECK = "the check at {} is not known to judge each row of a batch by itself"
_FIRST_START = {"dynamic_slice": 1, "dynamic_update_slice": 2}


def follow(
    jaxpr: core.Jaxpr, facts: Sequence[Fact], batch_size: Any, *, up_to_copies: bool = False
) -> list[Fact]:
    """The facts of a jaxpr's results, given those of its arguments.

    Whether there are results at all depends on the checks, so those must keep rows apart too.

    With `up_to_copies`, each fact says less: the value may also depend on which rows the batch
    holds, but not on how often it holds each.
    """
    proof = _Proof(Batch(batch_size), up_to_copies)
    results = proof.run(from_jaxpr(expanded(jaxpr)), facts)
    if proof.mixing_check:
        return [unless_mixed(fact, proof.mixing_check) for fact in results]
    return results


def _mixed(node: Node, problem: str) -> Mixed:
    return Mixed(lambda: f"{node.op} at {short(source_line(*node.site.equations))} {problem}")


class _Proof:
    def __init__(self, batch: Batch, up_to_copies: bool) -> None:
        self._batch, self._up_to_copies = batch, up_to_copies
        self._facts: dict[Value, Fact] = {}
        self.mixing_check: Mixed | None = None

    def run(self, graph: Graph, facts: Sequence[Fact]) -> list[Fact]:
        self._facts.update(zip(graph.inputs, facts, strict=True))
        for node in graph.nodes:
            results = self._results(node, list(map(self._fact, node.inputs)))
            for value, fact in zip(node.outputs, results, strict=True):
                self._facts[value] = self._checked(node, value, fact)
        return list(map(self._fact, graph.outputs))

    def _fact(self, value: Value) -> Fact:
        return SHARED if value.constant is not None else self._facts[value]

    def _checked(self, node: Node, value: Value, fact: Fact) -> Fact:
        """The fact, if the value's shape bears it out."""
        if isinstance(fact, Rows) and not self._batch.fits(value, fact):
            return _mixed(node, COMBINES)
        if fact == SHARED and self._batch.axes(value):
            return _mixed(node, READS_POSITION)
        return fact

    def _results(self, node: Node, facts: list[Fact]) -> Sequence[Fact]:
        match node.op:
            case "cond" | "check" if is_check(node.site.equations[0]):
                return self._check(node)
            case "cond":
                return self._cond(node, facts[0])
            case "while":
                return self._while(node, facts)
            case "scan" if self._batch.is_in(node.params["length"]):
                return self._map(node, facts)
            case "scan":
                return self._scan(node, facts)
            case "optimization_barrier" | "device_put":
                return facts
            case "custom_linear_solve":
                return self._linear_solve(node, facts)
            case "call_tf":
                return self._call_tf(node, facts)
        return [self._primitive(node, facts)] * len(node.outputs)

    def _primitive(self, node: Node, facts: list[Fact]) -> Fact:
        batch = self._batch
        if node.op == "tile" and facts == [SHARED]:
            return self._tiled(node)
        if batch.is_in([value for name, value in node.params.items() if name not in _SHAPES]):
            return _mixed(node, READS_SIZE)
        if node.op in _FIRST_START and isinstance(facts[0], Rows):
            # A slice of the whole axis is moved to its start, whatever the index.
            facts[_FIRST_START[node.op] + facts[0].axis] = SHARED
        if mixed := first_mixed(facts):
            return row_numbers.simplified(node, self._fact, batch) or mixed
        rows = [(i, fact) for i, fact in enumerate(facts) if isinstance(fact, Rows)]
        if not rows:
            return self._without_rows(node)
        if self._up_to_copies and node.op in _IDEMPOTENT and rows[0][1].axis in node.params["axes"]:
            return SHARED
        if node.op == "reshape":
            return reshaped(node, rows[0][1], batch) or _mixed(node, COMBINES)
        if node.op not in RULES:
            return _mixed(node, UNKNOWN)
        if not (result := moved(facts, functools.partial(RULES[node.op], node))):
            return _mixed(node, COMBINES)
        if node.op in _REGROUP and node.params[_REGROUP[node.op]] == result.axis:
            return regrouped(node, result, batch) or _mixed(node, COMBINES)
        sizes = {node.inputs[operand].shape[fact.axis] for operand, fact in rows}
        sizes |= {output.shape[result.axis] for output in node.outputs}
        return result if len(sizes) == 1 else _mixed(node, COMBINES)

    def _without_rows(self, node: Node) -> Fact:
        """The result of shared operands, which may yet be as long as the batch."""
        if node.op == "rng_uniform":
            return _mixed(node, "draws new random numbers on each call")
        axes = [axis for output in node.outputs for axis in self._batch.axes(output)]
        if not axes:
            return _mixed(node, READS_SIZE) if self._batch.is_in(node.params) else SHARED
        axis = axes[0]
        if node.op in ("broadcast_in_dim", "empty"):
            return Rows(axis, None)
        if node.op.startswith(("random_", "rng_")):
            return _mixed(node, "draws random numbers for the whole batch from one key")
        if node.op != "iota":
            return _mixed(node, READS_POSITION)
        if node.params["dimension"] not in axes:
            return Rows(axis, None)
        mixed = _mixed(node, READS_POSITION)
        is_numbering = len(axes) == 1 and node.output.shape[axis] == self._batch.size
        if is_numbering and row_numbers.holds_any_row_number(node.output):
            return row_numbers.RowNumbers(mixed.explain, axis)
        return mixed

    def _tiled(self, node: Node) -> Fact:
        """Repeating an axis of size 1 is a broadcast."""
        axes = self._batch.axes(node.output)
        if not axes:
            return SHARED
        is_broadcast = node.inputs[0].shape[axes[0]] == 1
        return Rows(axes[0], None) if is_broadcast else _mixed(node, READS_POSITION)

    def _check(self, node: Node) -> list[Fact]:
        if node.op == "cond":
            conditions = node.inputs
        else:
            failures = checkify_failures(node.site.equations[0])
            conditions = [node.inputs[failure.failed] for failure in failures]
        if not all(is_any_of_rows(condition, self._fact) for condition in conditions):
            self._distrust(node)
        return self.run(node.bodies[0], []) if node.bodies else []

    def _distrust(self, node: Node) -> None:
        """Notes that other rows decide whether the checks in this node, if it has any, fail."""
        for part in Graph([], [node], []).walk():
            equations = part.site.equations
            if self.mixing_check is None and is_check(equations[0]):
                line = short(source_line(*equations))
                self.mixing_check = Mixed(functools.partial(_CHECK.format, line))

    def _cond(self, node: Node, index: Fact) -> list[Fact]:
        if mixed := first_mixed([index]):
            self._distrust(node)
            return [mixed] * len(node.outputs)
        branches = [self.run(body, []) for body in node.bodies]
        return [either(facts, _mixed(node, COMBINES)) for facts in zip(*branches)]

    def _while(self, node: Node, facts: list[Fact]) -> list[Fact]:
        condition, body = node.bodies
        unproved = _mixed(node, COMBINES)

        def step(carry: Sequence[Fact]) -> list[Fact]:
            (goes_on,), results = self.run(condition, carry), self.run(body, carry)
            if goes_on == SHARED:
                return results
            if isinstance(goes_on, Mixed) or not self._up_to_copies:
                self._distrust(node)
            # Under `jax.vmap` there is a condition for each row, and a finished row stays as it is.
            return [either([unless_mixed(goes_on, goes_on), x], unproved) for x in results]

        return settled(facts, step, unproved)

    def _scan(self, node: Node, facts: list[Fact]) -> list[Fact]:
        (body,), carried = node.bodies, node.params["carried"]
        slices = [_shifted(fact, -1) for fact in facts[carried:]]
        stacked: list[Fact] = []

        def step(carry: Sequence[Fact]) -> list[Fact]:
            results = self.run(body, [*carry, *slices])
            stacked[:] = [_shifted(fact, 1) for fact in results[carried:]]
            return results[:carried]

        return [*settled(facts[:carried], step, _mixed(node, COMBINES)), *stacked]

    def _map(self, node: Node, facts: list[Fact]) -> list[Fact]:
        """A scan over the batch. In one step, that step's row is as good as shared."""
        (body,), carried = node.bodies, node.params["carried"]
        carry: list[Fact] = [_mixed(node, "carries a value from one row to the next")] * carried
        scanned = facts[carried:]
        rows = aligned([Rows(0, None), *(fact for fact in scanned if isinstance(fact, Rows))])
        slices = [unless_mixed(fact, SHARED) for fact in scanned]
        stacked = self.run(body, [*carry, *slices])[carried:]
        mixed = _mixed(node, COMBINES)
        return carry + [rows if rows and x == SHARED else unless_mixed(x, mixed) for x in stacked]

    def _linear_solve(self, node: Node, facts: list[Fact]) -> list[Fact]:
        """Only `solve` runs. The other functions, whose constants come too, are for derivatives."""
        counts = node.params["const_lengths"]
        start = counts.matvec + counts.vecmat
        operands = [*facts[start : start + counts.solve], *facts[sum(counts) :]]
        return self.run(from_jaxpr(expanded(node.params["jaxprs"].solve), site=node.site), operands)

    def _call_tf(self, node: Node, facts: list[Fact]) -> list[Fact]:
        operands: list[Fact] = []
        for value, fact in zip(node.inputs, facts):
            if not isinstance(fact, Rows):
                operands.append(unless_mixed(fact, SHARED))
            elif value.shape[fact.axis] == self._batch.size:
                operands.append(Rows(fact.axis))
            else:
                operands.append(_mixed(node, UNKNOWN))
        return tf_graph.follow(node.params["function"].concrete, operands, "call_tf")


def _shifted(fact: Fact, axes: int) -> Fact:
    if isinstance(fact, Rows):
        return dataclasses.replace(fact, axis=fact.axis + axes)
    return unless_mixed(fact, SHARED)
