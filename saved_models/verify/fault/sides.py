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
from jax2tf._compat.tensorflow.lite import keep_infinities
from jax2tf._xla import Target, call_region
from jax2tf.primitives.emit.interpreter import Interpreter
from jax2tf.primitives.ir import Graph, profiles
from jax2tf.primitives.ir.to_jax import to_jaxpr
from jax2tf.primitives.passes.pipelines import PIPELINES, Pass
from jax2tf.primitives.passes.weights.precompute import fold_weights
from jax2tf.primitives.program import simplified

from ...runtime.litert import LiteRtEngine
from ...store.folder import DEFAULT_SIGNATURE
from ...store.tensors import to_array
from .pieces import Known, Run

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


class LiteRt:
    name = "TFLite's converter or LiteRT's kernel, since TensorFlow runs the same ops correctly"

    def compile(self, piece: Graph, known: Known) -> Run:
        concrete = _traced(PlainOps(profiles.LITE).emitter(piece, known), piece, known)
        converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module())
        converter.allow_custom_ops = True  # or else a refusal prints pages of MLIR
        keep_infinities(converter)
        engine = LiteRtEngine(converter.convert())

        def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            inputs = {f"x{i}": array for i, array in enumerate([_sizes(known), *arrays])}
            outputs = engine(DEFAULT_SIGNATURE, inputs)
            return [outputs[f"y{index}"] for index in range(len(outputs))]

        return run


def sides_of_runtime(runtime: str) -> list[Side]:
    """The stages of a file for this runtime that can be tried apart, in their order."""
    sides: list[Side] = [PlainOps(profile) for profile in PIPELINES if profile.runtime == runtime]
    if runtime == profiles.LITE.runtime:
        sides.append(LiteRt())
    return sides


def _traced(emit: Emit, piece: Graph, known: Known) -> tf.types.experimental.ConcreteFunction:
    """The piece with its open sizes still open, since rules take other paths for those."""

    def call(sizes: tf.Tensor, *args: tf.Tensor) -> dict[str, tf.Tensor]:
        results = emit(args, Sizes({name: sizes[i] for i, name in enumerate(known.sizes)}))
        return {f"y{index}": result for index, result in enumerate(results)}

    specs = [
        tf.TensorSpec(_sizes(known).shape, tf.int32),
        *(tensor_spec(v.aval) for v in piece.inputs),
    ]
    named = [tf.TensorSpec.from_spec(spec, f"x{index}") for index, spec in enumerate(specs)]
    return tf.function(call, autograph=False).get_concrete_function(*named)


def _in_tensorflow(concrete: tf.types.experimental.ConcreteFunction, known: Known) -> Run:
    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = concrete(*map(tf.constant, [_sizes(known), *arrays]))
        return [to_array(outputs[f"y{index}"]) for index in range(len(outputs))]

    return run


def _sizes(known: Known) -> np.ndarray:
    return np.array([*known.sizes.values(), 0], np.int32)  # never empty, for LiteRT's sake
