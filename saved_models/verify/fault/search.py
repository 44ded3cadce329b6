"""The search for the equation at fault, by bisection.

The first equations are converted, JAX computes the rest, and the outputs are compared as in the
verification. The shortest such run that gives a wrong output ends in the equation at fault. This
passes over a difference that does no harm, such as the sign of an eigenvector. It also finds a
wrong fusion, which is made only once the last equation of its pattern is converted.
"""

import bisect
import contextlib
import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import jax
import ml_dtypes
import numpy as np
import tensorflow as tf

from jax2tf._base.errors import VerificationError
from jax2tf._base.sizes import Sizes
from jax2tf._compat.jax.jaxprs import place
from jax2tf.primitives.ir import Graph, Node, from_jaxpr
from jax2tf.primitives.ir.editor import remove_dead_nodes
from jax2tf.primitives.program import Weight

from ...runtime.engine import EngineError
from ...store.folder import brief
from ...store.records import Case
from ...store.tensors import to_array
from .. import compare
from .hybrid import Arrays, Hybrid, Path
from .mismatch import Suspect
from .pieces import Known
from .sides import PlainOps, Side

# The share of an output's tolerance that one equation's rounding stays below.
_ROUNDING = 0.25
# A pattern has fewer equations than this, so a probe seldom needs to convert earlier ones.
_OVERLAP = 40


class _Broken(Exception):
    """The other side gives no values of the right shapes."""


class _Found(Exception):
    """The rest of the program need not run."""


class Finding(NamedTuple):
    text: str
    is_fault: bool = False  # whether it is known to be more than rounding


class _Difference(NamedTuple):
    is_beyond_rounding: bool
    size: float
    text: str
    node: Node


class Search:
    """Looks for the fault in one request. It stops, with TimeoutError, at the time `end`."""

    def __init__(self, suspect: Suspect, end: float) -> None:
        self._suspect, function = suspect, suspect.function
        traced = function.traced
        graph = from_jaxpr(function.standalone.jaxpr)
        remove_dead_nodes(graph, set())
        operands = suspect.args[len(traced.parameters) :][: len(function.avals)]
        dims = [d for aval in function.avals for d in aval.shape if jax.export.is_symbolic_dim(d)]
        known = Known(
            Sizes.solve(function.avals, operands).variables,
            dims[0].scope if dims else None,
            {
                value: Weight(parameter.name, parameter.value, parameter.key)
                for value, parameter in zip(graph.inputs, traced.parameters)
                if parameter not in traced.written
            },
        )
        self._hybrid = Hybrid(graph, suspect.args, known, end)
        self._in_jax = self._hybrid.run(
            [], functools.partial(self._hybrid.in_jax, graph, 0, len(graph.nodes))
        )

    def is_captured_wrongly(self) -> bool:
        """Whether the program gives a wrong output though JAX itself runs it."""
        return self._is_wrong(self._in_jax)

    def shows_in(self, side: Side) -> bool:
        return self._fails(side, [], range(len(self._hybrid.graph.nodes)))

    def findings(self, side: Side) -> Iterator[Finding]:
        """Ever closer accounts of a fault that shows in `side`."""
        path: Path = []
        while True:
            nodes = self._graph(path).nodes
            span = yield from self._bisect(side, path, _OVERLAP)
            if span.start and not self._fails(side, path, span):  # distant equations have a part
                span = yield from self._bisect(side, path, len(nodes))
            node = nodes[span[-1]]
            yield Finding(f"The two sides first part at {_named(node)}.")
            for body in node.bodies:
                if self._fails(side, [*path, (node, body)], range(len(body.nodes))):
                    path = [*path, (node, body)]
                    break
            else:
                yield from self._causes(side, path, span)
                return

    def _bisect(self, side: Side, path: Path, overlap: int) -> Generator[Finding, None, range]:
        """The nodes up to the one at fault. Of those that have passed, `overlap` are converted."""
        nodes = self._graph(path).nodes
        right, wrong = 0, len(nodes)
        while wrong - right > 1:
            first, last = _named(nodes[right]), _named(nodes[wrong - 1])
            yield Finding(f"The two sides seem to part between {first} and {last}.")
            middle = (right + wrong) // 2
            if self._fails(side, path, range(max(0, right - overlap), middle)):
                wrong = middle
            else:
                right = middle
        return range(max(0, right - overlap), wrong)

    def _causes(self, side: Side, path: Path, span: range) -> Iterator[Finding]:
        nodes, index = self._graph(path).nodes, span[-1]
        bare = dataclasses.replace(side, count=0) if isinstance(side, PlainOps) else side
        alone = self._difference(bare, path, [span[-1:]])
        if alone.is_beyond_rounding:
            cause = f"It differs on JAX's own operands, so the fault is in {side.name}."
            yield _account(alone, cause)
            # The same fault may show earlier, where it is too small to spoil an output by itself.
            spans = [range(i, i + 1) for i in range(index) if nodes[i].op == alone.node.op]
            if spans and (earlier := self._difference(bare, path, spans)).is_beyond_rounding:
                yield _account(earlier, cause)
            return
        found = self._difference(side, path, [span])
        yield _account(found, "")
        if not found.is_beyond_rounding:
            cause = "That is only rounding, which the program magnifies or `tolerance` forbids."
            yield _account(found, cause)
        elif not isinstance(side, PlainOps):
            cause = "Alone it is right, so it is fused wrongly or magnifies earlier rounding."
            yield _account(found, cause)
        elif self._fails(bare, path, span):
            cause = "Its rule is right on JAX's own operands, but it magnifies smaller errors."
            yield _account(found, cause)._replace(is_fault=False)
        else:
            name = self._pass_at_fault(side, path, span)
            cause = f"Its rule is right, and the error comes with the pass '{name}'."
            yield _account(found, cause)

    def _pass_at_fault(self, side: PlainOps, path: Path, span: range) -> str:
        def fails_after(count: int) -> bool:
            return self._fails(dataclasses.replace(side, count=count), path, span)

        counts = range(1, len(side.passes))
        return side.passes[bisect.bisect_left(counts, True, key=fails_after)].name

    def _graph(self, path: Path) -> Graph:
        return path[-1][1] if path else self._hybrid.graph

    def _fails(self, side: Side, path: Path, span: range) -> bool:
        """Whether an output is wrong when `side` computes these nodes of the body."""
        graph = self._graph(path)

        def visit(arrays: Arrays) -> None:
            self._hybrid.in_jax(graph, 0, span.start, arrays)
            arrays.update(self._results(side, graph, span.start, span.stop, arrays))
            self._hybrid.in_jax(graph, span.stop, len(graph.nodes), arrays)

        try:
            results = self._hybrid.run(path, visit)
        except _Broken:
            return True
        return self._is_wrong(results)

    def _results(self, side: Side, graph: Graph, start: int, stop: int, arrays: Arrays) -> Arrays:
        try:
            results = self._hybrid.results(side, graph, start, stop, arrays)
        except (tf.errors.OpError, EngineError) as error:
            raise _Broken(f"it fails: {brief(error).rstrip('.')}") from error
        for value, array in results.items():
            if array.shape != (shape := self._hybrid.known.shape(value)):
                raise _Broken(f"its result has shape {array.shape}, where JAX gives {shape}")
        return results

    def _is_wrong(self, results: Sequence[np.ndarray]) -> bool:
        function, _, case, names = self._suspect
        count = function.traced.out_tree.num_leaves
        if not names:
            end = len(function.traced.jaxpr.outvars)  # the state of its checks follows
            state = zip(results[count:end], self._in_jax[count:end])
            return any(_is_beyond(1, got, want) for got, want in state)
        try:
            with function.restoring_variables():
                answer = function.answer(list(map(tf.constant, results[:count])))
            outputs = {name: to_array(tensor) for name, tensor in answer.items()}
            return not set(names).isdisjoint(compare.differing(case, outputs))
        except tf.errors.OpError, VerificationError:  # in postprocess, or another shape
            return True

    def _difference(self, side: Side, path: Path, spans: Sequence[range]) -> _Difference:
        """The first difference beyond rounding in a span given JAX's values, or the largest."""
        graph, hybrid = self._graph(path), self._hybrid
        found = _Difference(False, -1.0, "its result is JAX's", graph.nodes[spans[0][-1]])

        def visit(arrays: Arrays) -> None:
            nonlocal found
            done = 0
            for span in spans:
                start, stop = span.start, span.stop
                hybrid.in_jax(graph, done, start, arrays)
                hybrid.in_jax(graph, start, stop, arrays)
                done, node = stop, graph.nodes[stop - 1]
                when = "".join(
                    f"in step {n} of the {loop.op}, " for loop, n in hybrid.steps.items()
                )
                try:
                    results = self._results(side, graph, start, stop, arrays)
                    differences = [_compared(x, arrays[value]) for value, x in results.items()]
                except _Broken as error:
                    differences = [(True, np.inf, str(error))]
                for is_beyond_rounding, size, text in differences:
                    if (is_beyond_rounding, size) > found[:2]:
                        found = _Difference(is_beyond_rounding, size, when + text, node)
                if found.is_beyond_rounding:
                    raise _Found
            hybrid.in_jax(graph, done, len(graph.nodes), arrays)

        with contextlib.suppress(_Found):
            hybrid.run(path, visit)
        return found


def _compared(got: np.ndarray, want: np.ndarray) -> tuple[bool, float, str]:
    errors = compare.distance(got, want)
    size = float(errors.max(initial=0))
    if not size:
        return False, 0.0, "its result is JAX's"
    worst = np.unravel_index(errors.argmax(), errors.shape)
    values = f"it gives {got[worst]!s} where JAX gives {want[worst]!s}"
    if compare.is_inexact(want.dtype) and np.isfinite(size):
        text = f"{values}, an error of {size:.3g}"
    else:
        count = np.count_nonzero(errors == size)
        text = f"{values}, and is that wrong in {count} of {errors.size} elements"
    return _is_beyond(_ROUNDING, got, want), size, text


def _is_beyond(share: float, got: np.ndarray, want: np.ndarray) -> bool:
    """Whether the error exceeds this share of the usual tolerance for the type."""
    name = ml_dtypes.finfo(want.dtype).dtype.name if compare.is_inexact(want.dtype) else ""
    tolerance = share * compare.TOLERANCES.get(name, max(compare.TOLERANCES.values()))
    return bool(compare.wrong_elements(Case("", {}, {"": want}, {"": tolerance}), "", got).any())


def _account(difference: _Difference, cause: str) -> Finding:
    text = f"The two sides first part at {_named(difference.node)}: {difference.text}. {cause}"
    return Finding(text.rstrip(), difference.is_beyond_rounding)


def _named(node: Node) -> str:
    return f"{node.op} at {place(*node.site.equations)}"
