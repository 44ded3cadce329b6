"""Making a model's float file, and naming the equations behind a failure."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping

import tensorflow as tf

from jax2tf._base.errors import ConversionError
from jax2tf._base.graphs.walk import walk
from jax2tf.primitives.ir import Graph

from ...runtime.engine import EngineError
from ...runtime.litert import LiteRtEngine
from ...store.records import Case
from ...verify.accuracy import Reduction
from ..model_file import FileReport, ModelFile
from ..sources import Sources
from .converter import Unconverted, to_tflite
from .linking.link import Ports, link
from .operators import Operator, count_operators, read_operators
from .program import shared_programs
from .pure_function import pure_function
from .state import state_variables


class Conversion:
    """Makes the float file of a model, and checks it."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self._state = state_variables(file.functions)
        self._programs, self._unfrozen = shared_programs(file.functions, self._state)
        nodes = [node for program in self._programs for node in program.graph.nodes]
        self.sources = Sources(Graph([], nodes, []), "TFLite")

    def write(self, content: bytes, reduction: Reduction | None = None) -> FileReport:
        operators = list(read_operators(content))
        missing = collections.defaultdict[str, str](str)
        for op in operators:
            if op.is_custom:
                missing[f"TFLite has no builtin {op.name} for these types"] += self._names(op)
        if missing:
            self.sources.refuse(missing)
        try:
            report = self._file.write(content, LiteRtEngine, reduction)
        except EngineError as error:
            failed = re.findall(r"Node number (\d+) \((\w+)\)", str(error.__cause__))[:1]
            names = [self._names(op) for op in operators if (str(op.index), op.name) in failed]
            cause = str(error).partition("Node number")[0] or error
            self.sources.refuse({f"LiteRT fails: {cause}": "".join(names)})
        return dataclasses.replace(report, ops=count_operators(content))

    def convert(self) -> bytes:
        self._functions, ports = {}, {}
        for function, program in zip(self._file.functions, self._programs):
            self._functions[function.name], ports[function.name] = pure_function(
                function, program, self._unfrozen, self._state
            )
        _refuse_empty_images(self._file.reference.cases(), ports)
        try:
            content = to_tflite(tf.Module(), self._functions)
        except Unconverted as error:
            self.sources.refuse({error.cause: error.details})
        return link(content, ports, list(self._state.values()))

    def _names(self, op: Operator) -> str:
        """The TensorFlow ops behind `op`. A model's output loses its name, but not its type."""
        if self.sources.named_in(op.output):
            return f"{op.output} "
        plain = op.name.replace("_", "").lower()
        ops = (op for function in self._functions.values() for op in walk(function.graph))
        return "".join(f"{op.name} " for op in ops if op.type.lower() == plain)


def _refuse_empty_images(cases: Iterable[Case], ports: Mapping[str, Ports]) -> None:
    for case in cases:
        for name, axes in ports[case.signature].convolved.items():
            shape = case.inputs[name].shape
            if any(shape[axis] == 0 for axis in axes):
                raise ConversionError(
                    f"an example of input '{name}' has shape {shape}, but LiteRT cannot convolve "
                    "an empty array. Leave that example out, and do not call the file with one."
                )
