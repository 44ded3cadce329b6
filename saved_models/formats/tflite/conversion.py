"""Running TensorFlow's converter, and naming the equations behind a failure."""

import collections
import dataclasses
import re
from collections.abc import Callable
from typing import NoReturn

import tensorflow as tf
from jax.extend import core

from jax2tf._base.dtypes import tensor_spec
from jax2tf._base.errors import ConversionError
from jax2tf._base.graphs.walk import walk
from jax2tf._base.sizes import Sizes
from jax2tf._compat.jax.jaxprs import source_line
from jax2tf._compat.tensorflow.lite import ConverterError, keep_infinities
from jax2tf.primitives.program import Program

from ...runtime.engine import EngineError
from ...runtime.litert import LiteRtEngine
from ...store.folder import brief
from ...verify.compare import Reduction
from ..model_file import FileReport, ModelFile
from .operators import Operator, count_operators, read_operators
from .program import lite_program

_MAX_LINES = 10


class Conversion:
    """The model as a TensorFlow function, with its weights as constants."""

    def __init__(self, file: ModelFile) -> None:
        self._file, function = file, file.function
        program = lite_program(function)
        self._sites = _number_nodes(program)

        @tf.function(autograph=False)
        def serve(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
            weights = [tf.constant(weight.value) for weight in program.weights]
            sizes = Sizes.solve(function.avals, tensors)
            return function.answer(program.emit(tensors, sizes, weights))

        specs = map(tf.TensorSpec.from_spec, map(tensor_spec, function.avals), function.inputs)
        with function.dtypes():
            self._serve = serve.get_concrete_function(*specs)

    def write(self, content: bytes, reduction: Reduction | None = None) -> FileReport:
        operators = list(read_operators(content))
        missing = collections.defaultdict[str, str](str)
        for op in operators:
            if op.is_custom:
                missing[f"TFLite has no builtin {op.name} for these types"] += self._names(op)
        if missing:
            self._refuse(missing)
        try:
            report = self._file.write(content, LiteRtEngine, reduction)
        except EngineError as error:
            failed = re.findall(r"Node number (\d+) \((\w+)\)", str(error.__cause__))[:1]
            names = [self._names(op) for op in operators if (str(op.index), op.name) in failed]
            cause = str(error).partition("Node number")[0] or error
            self._refuse({f"LiteRT fails: {cause}": "".join(names)})
        return dataclasses.replace(report, ops=count_operators(content))

    def convert(
        self, configure: Callable[[tf.lite.TFLiteConverter], None] = keep_infinities
    ) -> bytes:
        converter = tf.lite.TFLiteConverter.from_concrete_functions([self._serve], tf.Module())
        # An op without a builtin then comes back by name, and not as pages of MLIR on stderr.
        converter.allow_custom_ops = True
        configure(converter)
        try:
            return converter.convert()
        except (ConverterError, RuntimeError, ValueError) as error:
            cause = re.search(r"error: (.*)", str(error))
            names = str(getattr(error, "errors", "")) + str(error)
            self._refuse({cause[1] if cause else brief(error): names})

    def _names(self, op: Operator) -> str:
        """The TensorFlow ops behind `op`. A model's output loses its name, but not its type."""
        if self._sources(op.output):
            return f"{op.output} "
        plain = op.name.replace("_", "").lower()
        return "".join(f"{o.name} " for o in walk(self._serve.graph) if o.type.lower() == plain)

    def _sources(self, names: str) -> list[str]:
        """The equations behind the ops that a text names, by each name's innermost number."""
        numbers = re.findall(r"eqn(\d+)(?![^\s;]*eqn\d)", names)
        sites = [self._sites[int(number)] for number in numbers]
        return list(dict.fromkeys(f"{s[0].primitive.name} at {source_line(*s)}" for s in sites))

    def _refuse(self, names_by_cause: dict[str, str]) -> NoReturn:
        lines = [
            f"  {source}: {cause:.200}\n"
            for cause, names in names_by_cause.items()
            for source in self._sources(names) or ["the model"]
        ]
        advice = "Write them with other operations."
        text = "".join(lines[:_MAX_LINES])
        raise ConversionError(f"these equations do not work in TFLite:\n{text}{advice}") from None


def _number_nodes(program: Program) -> list[tuple[core.JaxprEqn, ...]]:
    """Puts a number in the names of each node's ops, and returns the equations by number."""
    nodes = [node for node in program.graph.walk() if node.site.equations]
    for number, node in enumerate(nodes):
        node.site = node.site._replace(scope=f"{node.site.scope}/eqn{number}")
    return [node.site.equations for node in nodes]
