"""A jaxpr with its calls inlined, in a form that passes can edit.

Loop bodies and branches are nested graphs that refer to outer values directly, so a pattern sees
through a loop's boundary, and moving a node out of a loop needs no change to its operands.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.extend import core

from jax2tf._base.jaxprs import CALLS
from jax2tf._base.types import PyTree, Shape
from jax2tf._compat.jax.jaxprs import scan_counts

from .axes import known_size

type Aval = jax.core.ShapedArray
type DType = Any  # NumPy's, or that of a PRNG key

LOOPS = ("scan", "while")
CONTROL_FLOW = ("cond", *LOOPS)


class Site(NamedTuple):
    """Where a node comes from: its equation and then the calls around it, and its name scope."""

    equations: tuple[core.JaxprEqn, ...] = ()
    scope: str = ""

    def enter(self, eqn: core.JaxprEqn) -> Site:
        scope = "/".join(filter(None, (self.scope, str(eqn.source_info.name_stack))))
        return Site((eqn, *self.equations), scope)


_TOP = Site()


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    aval: Aval
    node: Node | None = None
    constant: np.ndarray | None = None

    @property
    def shape(self) -> Shape:
        return self.aval.shape

    @property
    def dtype(self) -> DType:
        return self.aval.dtype

    @property
    def ndim(self) -> int:
        return len(self.aval.shape)

    @property
    def known_size(self) -> int:
        return known_size(self.shape)

    @property
    def op(self) -> str | None:
        return self.node.op if self.node else None


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One equation, or a fused group of them (which has no `primitive`)."""

    op: str
    primitive: core.Primitive | None
    inputs: list[Value]
    params: dict[str, Any]
    site: Site
    has_effects: bool = False
    bodies: list[Graph] = dataclasses.field(default_factory=list)
    outputs: list[Value] = dataclasses.field(default_factory=list)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def settings(self) -> contextlib.AbstractContextManager[object]:
        """Which numbers a key gives depends on the settings under which its equation was traced."""
        if self.op.startswith("random_"):
            return self.site.equations[0].ctx.manager
        return contextlib.nullcontext()

    def produce(self, avals: Sequence[Aval]) -> list[Value]:
        self.outputs = [Value(aval, self) for aval in avals]
        return self.outputs

    def reads(self) -> Iterator[Value]:
        """The operands, and everything that the bodies read or return."""
        yield from self.inputs
        for body in self.bodies:
            yield from body.outputs
            for node in body.nodes:
                yield from node.reads()


@dataclasses.dataclass(eq=False, slots=True)
class Graph:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    frozen: frozenset[Value] = frozenset()  # the inputs that never change: a model's weights

    def copy(self, copies: dict[Value, Value] | None = None) -> Graph:
        """A graph that passes can edit without changing this one."""
        copies = {} if copies is None else copies

        def copied(values: Iterable[Value]) -> list[Value]:
            return [copies.get(value, value) for value in values]  # constants never change

        copies |= {value: Value(value.aval) for value in self.inputs}
        nodes = []
        for node in self.nodes:
            bodies = [body.copy(copies) for body in node.bodies]
            nodes.append(dataclasses.replace(node, inputs=copied(node.inputs), bodies=bodies))
            copies |= zip(node.outputs, nodes[-1].produce([v.aval for v in node.outputs]))
        return Graph(
            copied(self.inputs), nodes, copied(self.outputs), frozenset(copied(self.frozen))
        )

    def nested(self) -> list[Graph]:
        """Every body at any depth, the innermost first, and then this graph."""
        return [*(body for node in self.walk() for body in node.bodies), self]

    def loops(self) -> list[tuple[Node, Graph]]:
        """Every loop, with the graph that holds it. Inner loops come before outer ones."""
        return [(node, g) for g in self.nested() for node in g.nodes if node.op in LOOPS]

    def insert_before(self, node: Node, new: Sequence[Node]) -> None:
        index = self.nodes.index(node)
        self.nodes[index:index] = new

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            for body in node.bodies:
                yield from body.walk()
            yield node

    def readers(self) -> dict[Value, list[Node | None]]:
        """The nodes that read each value, with None for each graph that returns it."""
        found: dict[Value, list[Node | None]] = collections.defaultdict(list)
        for node in self.walk():
            for value in node.inputs:
                found[value].append(node)
        for graph in self.nested():
            for value in graph.outputs:
                found[value].append(None)
        return found


def constant(array: Any, aval: Aval | None = None) -> Value:
    if aval is None:
        aval = jax.core.ShapedArray(array.shape, array.dtype)
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            return Value(aval, constant=np.asarray(jax.random.key_data(array)))
    return Value(aval, constant=np.asarray(array, aval.dtype))


def trace(fn: Callable[..., Any], avals: Sequence[Aval]) -> tuple[core.Jaxpr, PyTree]:
    """The jaxpr of `fn` on unsharded arrays of these types, and the structure of its result."""
    specs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    # The user's default is already in the equations that it was meant for.
    with jax.default_matmul_precision(None):
        return jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*specs)


def from_jaxpr(jaxpr: core.Jaxpr, captured: Sequence[Value] = (), site: Site = _TOP) -> Graph:
    """The graph of a jaxpr whose leading arguments are the outer values `captured`."""
    inputs = [Value(_aval(var)) for var in jaxpr.invars[len(captured) :]]
    nodes: list[Node] = []
    return Graph(inputs, nodes, inline(jaxpr, [*captured, *inputs], nodes, site))


def inline(
    jaxpr: core.Jaxpr, args: Sequence[Value], nodes: list[Node], site: Site = _TOP
) -> list[Value]:
    """Appends the jaxpr's equations to `nodes`, and returns its results."""
    values = {var: constant(c, _aval(var)) for var, c in zip(jaxpr.constvars, jaxpr.consts)}
    values.update(zip(jaxpr.invars, args, strict=True))

    def read(atom: core.Var | core.Literal) -> Value:
        return constant(atom.val, _aval(atom)) if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        results = _add_equation(eqn, [read(atom) for atom in eqn.invars], nodes, site.enter(eqn))
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _add_equation(
    eqn: core.JaxprEqn, inputs: list[Value], nodes: list[Node], site: Site
) -> list[Value]:
    name, params = eqn.primitive.name, eqn.params
    if CALLS.get(name) in params:
        return inline(params[CALLS[name]], inputs, nodes, site)
    match name:
        case "shard_map" if params["mesh"].size == 1:
            return inline(params["jaxpr"], inputs, nodes, site)
        case "platform_index":
            return [constant(_cpu_branch(params["platforms"]), _aval(eqn.outvars[0]))]
        case "cond" if inputs[0].constant is not None:
            return inline(params["branches"][int(inputs[0].constant)], inputs[1:], nodes, site)

    node = Node(name, eqn.primitive, inputs, dict(params), site, bool(eqn.effects))
    if name in CONTROL_FLOW:
        _nest_bodies(node)
    nodes.append(node)
    return node.produce([_aval(var) for var in eqn.outvars])


def _cpu_branch(platforms: Sequence[Sequence[str] | None]) -> int:
    return next(i for i, names in enumerate(platforms) if names is None or "cpu" in names)


def _nest_bodies(node: Node) -> None:
    """Turns jaxpr parameters into bodies, and keeps only the operands that vary between calls."""
    inputs, params, site = node.inputs, node.params, node.site
    node.primitive, node.params = None, {}
    if node.op == "cond":
        node.inputs = inputs[:1]
        node.bodies = [from_jaxpr(branch, inputs[1:], site) for branch in params["branches"]]
    elif node.op == "while":
        split = params["cond_nconsts"]
        end = split + params["body_nconsts"]
        node.inputs = inputs[end:]
        node.bodies = [
            from_jaxpr(params["cond_jaxpr"], inputs[:split], site),
            from_jaxpr(params["body_jaxpr"], inputs[split:end], site),
        ]
    else:
        consts, carried = scan_counts(params)
        node.inputs = inputs[consts:]
        node.bodies = [from_jaxpr(params["jaxpr"], inputs[:consts], site)]
        node.params = {"carried": carried, "length": params["length"], "reverse": params["reverse"]}


def _aval(atom: core.Var | core.Literal) -> Aval:
    """Once a jaxpr is expanded, its values are arrays, but for tokens that no pass looks at."""
    return cast(Aval, atom.aval)
