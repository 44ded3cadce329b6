"""The other side of the comparison: ways to convert a piece of a program, and to run it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import tensorflow as tf
from jax.extend import core

from jax2tf._base.dtypes import tensor_spec
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import Tensors
from jax2tf._xla import Target, call_region
from jax2tf.primitives.emit.interpreter import Interpreter
from jax2tf.primitives.ir import Graph, profiles
from jax2tf.primitives.ir.to_jax import to_jaxpr
from jax2tf.primitives.passes.pipelines import PIPELINES, Pass
from jax2tf.primitives.passes.weights.precompute import fold_weights
from jax2tf.primitives.program import simplified

from ...runtime.engine import Engine
from ...store.folder import DEFAULT_SIGNATURE
from ...store.tensors import to_array
from .pieces import Known, Run

type Concrete = tf.types.experimental.ConcreteFunction
type Emit = Callable[[Sequence[tf.Tensor], Sizes], Tensors]

_FOLD = Pass("compute what depends on weights alone", lambda graph: None)


class Side(Protocol):
    @property
    def name(self) -> str:
        """What is at fault if one equation alone is wrong."""

    def compile(self, piece: Graph, known: Known) -> Run: ...


@dataclasses.dataclass(frozen=True)
class PlainOps:
    """The passes and rules of a profile, run by TensorFlow.

    Attributes:
      target: if given, XLA runs the equations that have no rule.
      count: if given, only this many of the passes run.
    """

    profile: profiles.Profile
    target: Target | None = None
    count: int | None = None
    name = "its rule, or in TensorFlow's kernel"

    @property
    def passes(self) -> list[Pass]:
        pipeline = PIPELINES[self.profile]
        steps = [*pipeline.shared, _FOLD, *pipeline.own]
        return [step for step in steps if step.precision is None][: self.count]

    def compile(self, piece: Graph, known: Known) -> Run:
        return _in_tensorflow(_traced(self.emitter(piece, known), piece, known), known)

    def emitter(self, piece: Graph, known: Known) -> Emit:
        graph = piece.copy()
        inputs = list(graph.inputs)
        given = zip(inputs, piece.inputs)
        weights = {new: known.weights[old] for new, old in given if old in known.weights}
        graph.frozen = frozenset(weights)
        for step in self.passes:
            step.run(graph)
            if step is _FOLD:
                graph.inputs = [value for value in inputs if value not in weights]
                weights = fold_weights(graph, weights)
                graph.inputs += weights
                graph.frozen = frozenset(weights)

        def emit(args: Sequence[tf.Tensor], sizes: Sizes) -> Tensors:
            tensors = dict(zip(inputs, args))
            tensors |= {value: tf.constant(weight.value) for value, weight in weights.items()}
            interpreter = Interpreter(self.profile, sizes, simplified, self._in_xla)
            return interpreter.run(graph, {}, *(tensors[value] for value in graph.inputs))

        return emit

    def _in_xla(self, jaxpr: core.Jaxpr, operands: Sequence[tf.Tensor], sizes: Sizes) -> Tensors:
        return call_region(jaxpr, operands, sizes, self.target or Target(None, ["cpu"]))


@dataclasses.dataclass(frozen=True)
class Xla:
    target: Target
    name = "TensorFlow's XLA, or in what was rewritten for it"

    def compile(self, piece: Graph, known: Known) -> Run:
        def emit(args: Sequence[tf.Tensor], sizes: Sizes) -> Tensors:
            return call_region(to_jaxpr(piece), args, sizes, self.target)

        return _in_tensorflow(_traced(emit, piece, known), known)


@dataclasses.dataclass(frozen=True)
class Converted:
    """The plain ops of a profile, through the converter of its runtime.

    Attributes:
      load: takes a function, and the names of its inputs and of its outputs.
    """

    profile: profiles.Profile
    load: Callable[[Concrete, list[str], list[str]], Engine]

    @property
    def name(self) -> str:
        return f"{self.profile.runtime}'s converter or runtime; TensorFlow runs the same ops right"

    def compile(self, piece: Graph, known: Known) -> Run:
        concrete = _traced(PlainOps(self.profile).emitter(piece, known), piece, known)
        inputs, outputs = _names("x", len(piece.inputs) + 1), _names("y", len(piece.outputs))
        engine = self.load(concrete, inputs, outputs)

        def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            results = engine(DEFAULT_SIGNATURE, dict(zip(inputs, [_sizes(known), *arrays])))
            return [results[name] for name in outputs]

        return run


def _names(letter: str, count: int) -> list[str]:
    return [f"{letter}{index:06}" for index in range(count)]  # TensorFlow sorts them


def _traced(emit: Emit, piece: Graph, known: Known) -> Concrete:
    """The piece with its open sizes still open, since rules take other paths for those."""

    def call(sizes: tf.Tensor, *args: tf.Tensor) -> dict[str, tf.Tensor]:
        results = emit(args, Sizes({name: sizes[i] for i, name in enumerate(known.sizes)}))
        return dict(zip(_names("y", len(results)), results))

    specs = [
        tf.TensorSpec(_sizes(known).shape, tf.int32),
        *(tensor_spec(v.aval) for v in piece.inputs),
    ]
    named = map(tf.TensorSpec.from_spec, specs, _names("x", len(specs)))
    return tf.function(call, autograph=False).get_concrete_function(*named)


def _in_tensorflow(concrete: Concrete, known: Known) -> Run:
    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = concrete(*map(tf.constant, [_sizes(known), *arrays]))
        return [to_array(outputs[name]) for name in sorted(outputs)]

    return run


def _sizes(known: Known) -> np.ndarray:
    return np.array([*known.sizes.values(), 0], np.int32)  # never empty, for LiteRT's sake
