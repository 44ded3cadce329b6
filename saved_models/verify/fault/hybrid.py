"""Running a program in JAX, all but some equations of one body, which another side takes.

Python drives the loops and branches that lead to that body, so the two sides can take turns in it.
"""

import bisect
import collections
import time
from collections.abc import Callable, Iterable, MutableMapping, Sequence

import numpy as np

from jax2tf._base.dtypes import to_tf
from jax2tf._base.sizes import Sizes
from jax2tf.primitives.ir import Graph, Node, Value, profiles

from .pieces import Known, Run, cut, in_jax
from .sides import PlainOps, Side

type Arrays = MutableMapping[Value, np.ndarray]
type Body = Callable[..., list[np.ndarray]]
# From the whole program to one of its bodies: each loop or branch, and the body of it to enter.
type Path = Sequence[tuple[Node, Graph]]

# JAX cannot export one for open sizes, and would only hand it to TensorFlow anyway.
_TF_CALL = "call_tf"


class Hybrid:
    """One request to one program. Raises TimeoutError once `time.monotonic()` passes `end`.

    Attributes:
      steps: the current step of each loop that Python is driving, from the outermost one.
    """

    def __init__(self, graph: Graph, args: Sequence[np.ndarray], known: Known, end: float) -> None:
        self.graph, self.known = graph, known
        self.steps: dict[Node, int] = {}
        self._args, self._end = args, end
        self._compiled: dict[tuple[Side | None, Graph, int, int], tuple[Graph, Run]] = {}
        self._cuts = {body: _around_tf_calls(body) for body in graph.nested()}

    def run(self, path: Path, visit: Callable[[Arrays], None]) -> list[np.ndarray]:
        """The program's results. Each time, `visit` computes the body that `path` ends in."""
        self.steps = {}
        return self._walk(self.graph, dict(zip(self.graph.inputs, self._args)), path, visit)

    def in_jax(self, graph: Graph, start: int, stop: int, arrays: Arrays) -> None:
        """Adds the results of these nodes to `arrays`."""
        # What was cut once stays cut, so a bisection compiles each equation only about twice.
        cuts = self._cuts[graph]
        for index in {start, stop}.difference(cuts):
            bisect.insort(cuts, index)
        for index in range(cuts.index(start), cuts.index(stop)):
            arrays.update(self.results(None, graph, cuts[index], cuts[index + 1], arrays))

    def results(
        self, side: Side | None, graph: Graph, start: int, stop: int, arrays: Arrays
    ) -> dict[Value, np.ndarray]:
        """What `side`, or else JAX, computes for these nodes."""
        self._look_at_the_clock()
        key = side, graph, start, stop
        if key not in self._compiled:
            if side:  # these hold the weights, and are seldom of use twice
                self._compiled = {
                    k: entry
                    for k, entry in self._compiled.items()
                    if k[0] is None or k[3] - k[2] == 1
                }
            piece = cut(graph, start, stop)
            if not piece.outputs:
                return {}
            if not side and piece.nodes[0].op == _TF_CALL:
                side = PlainOps(profiles.EXECUTOR, count=0)
            self._compiled[key] = piece, (side.compile if side else in_jax)(piece, self.known)
        piece, run = self._compiled[key]
        return dict(zip(piece.outputs, run(_read(arrays, piece.inputs)), strict=True))

    def _walk(
        self, graph: Graph, arrays: Arrays, path: Path, visit: Callable[[Arrays], None]
    ) -> list[np.ndarray]:
        if not path:
            visit(arrays)
            return _read(arrays, graph.outputs)
        (node, entered), *rest = path

        def as_function(body: Graph) -> Body:
            def call(*args: np.ndarray) -> list[np.ndarray]:
                self._look_at_the_clock()
                inner = collections.ChainMap(dict(zip(body.inputs, args, strict=True)), arrays)
                if body is entered:
                    return self._walk(body, inner, rest, visit)
                self.in_jax(body, 0, len(body.nodes), inner)
                return _read(inner, body.outputs)

            return call

        index = graph.nodes.index(node)
        self.in_jax(graph, 0, index, arrays)
        results = self._drive(node, list(map(as_function, node.bodies)), _read(arrays, node.inputs))
        arrays.update(zip(node.outputs, results, strict=True))
        self.in_jax(graph, index + 1, len(graph.nodes), arrays)
        return _read(arrays, graph.outputs)

    def _drive(self, node: Node, bodies: list[Body], args: list[np.ndarray]) -> list[np.ndarray]:
        match node.op:
            case "cond":
                return bodies[np.clip(int(args[0]), 0, len(bodies) - 1)]()
            case "while":
                return self._while(node, bodies[0], bodies[1], args)
        return self._scan(node, bodies[0], args)

    def _while(
        self, node: Node, test: Body, step: Body, state: list[np.ndarray]
    ) -> list[np.ndarray]:
        self.steps[node] = 0
        while (running := test(*state)[0]).any():
            # Under vmap, the members that have finished keep their state.
            state = [np.where(running.T, new.T, old.T).T for new, old in zip(step(*state), state)]
            self.steps[node] += 1
        return state

    def _scan(self, node: Node, step: Body, args: list[np.ndarray]) -> list[np.ndarray]:
        carried = node.params["carried"]
        state, sequences = args[:carried], args[carried:]
        stacks = [
            np.empty(self.known.shape(value), to_tf(value.dtype).as_numpy_dtype)
            for value in node.outputs[carried:]
        ]
        rows = range(Sizes(self.known.sizes).size(node.params["length"]))
        for row in reversed(rows) if node.params["reverse"] else rows:
            self.steps[node] = row
            results = step(*state, *(sequence[row, ...] for sequence in sequences))
            state = results[:carried]
            for stack, result in zip(stacks, results[carried:]):
                stack[row] = result
        return [*state, *stacks]

    def _look_at_the_clock(self) -> None:
        if time.monotonic() > self._end:
            raise TimeoutError


def _around_tf_calls(graph: Graph) -> list[int]:
    calls = [index for index, node in enumerate(graph.nodes) if node.op == _TF_CALL]
    return sorted({*calls, *(index + 1 for index in calls)})


def _read(arrays: Arrays, values: Iterable[Value]) -> list[np.ndarray]:
    return [arrays[value] if value.constant is None else value.constant for value in values]
