"""`save_tflite`: plain ops, through TensorFlow's converter, checked in LiteRT."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NoReturn

import tensorflow as tf
from jax.extend import core

from jax2tf._base.dtypes import tensor_spec
from jax2tf._base.errors import ConversionError, import_extra
from jax2tf._base.graphs.walk import walk
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import PyTree, StrPath
from jax2tf._compat.jax.jaxprs import source_line
from jax2tf._compat.tensorflow.lite import ConverterError, keep_infinities
from jax2tf.primitives.ir import profiles, sweep
from jax2tf.primitives.passes.lite.sum_of_squares import hide_normalization
from jax2tf.primitives.program import Program, Weight

from ..capture.signature import Signature
from ..capture.traced_signature import TracedSignature
from ..runtime.engine import EngineError
from ..runtime.litert import LiteRtEngine
from ..store.folder import brief
from ..verify.compare import Reduction
from ..verify.reference import Tolerance
from .model_file import FileReport, ModelFile, publishing_model

# Each quantization, and what to try if it ruins a model.
_QUANTIZATIONS = {
    "float16": "Leave quantize out.",
    "dynamic": 'Try quantize="float16".',
    "int8": 'Give examples that cover the range of real inputs, or try quantize="dynamic".',
}
# A mean relative error. Eight bits cost a deep network about a tenth, with its classes intact.
_RUINOUS_ERROR = 0.25
_MAX_BYTES = 2**31  # of a FlatBuffer
_MAX_LINES = 10


def save_tflite(
    path: StrPath,
    fn: Callable[..., PyTree],
    inputs: PyTree[tf.TensorSpec],
    params: PyTree = None,
    quantize: Literal["float16", "dynamic", "int8"] | None = None,
    examples: Iterable[PyTree] | None = None,
    *,
    polymorphic_shapes: PyTree[str | None] = None,
    polymorphic_constraints: Sequence[str] = (),
    tolerance: Tolerance = None,
) -> FileReport:
    """Writes a JAX function as a TFLite file of builtin ops that was checked against `jax.jit`.

    Args:
      path: the file. It is replaced only once the new model has passed.
      fn: a function, or a module of Flax, Equinox or Keras.
      inputs: a pytree of `tf.TensorSpec`s for each argument. Sizes may be None.
      params: if given, `fn` is called as `fn(params, *args)`.
      quantize: "float16" or "dynamic" stores the weights in 16 or 8 bits. "int8" also computes in
        8 bits, with ranges taken from `examples`. Inputs and outputs keep their types.
      examples: argument tuples to check the model on. By default they are made up.
      polymorphic_shapes: as in `save`.
      polymorphic_constraints: as in `save`.
      tolerance: as in `save`.

    Returns:
      A report with the file's inputs, outputs, ops, size and largest error.

    Raises:
      ConversionError: an equation has no builtin op or fails in LiteRT, or the model has state.
      VerificationError: the file does not give JAX's values, or `quantize` ruins them.
      ModelError: the file cannot be written at `path`.
      ImportError: the `tflite` extra is not installed.

    Example:
      jax2tf.save_tflite("model.tflite", model.apply, [tf.TensorSpec([None, 64])], params)
      run = ai_edge_litert.interpreter.Interpreter("model.tflite").get_signature_runner()
      outputs = run(x=rows)
    """
    if quantize not in (None, *_QUANTIZATIONS):
        raise ValueError(
            f"quantize must be None or one of {list(_QUANTIZATIONS)}, but got {quantize!r}."
        )
    if quantize == "int8" and examples is None:
        raise ValueError('quantize="int8" takes its ranges from examples. Pass some real inputs.')
    import_extra("ai_edge_litert", "tflite")
    signature = Signature(
        fn,
        inputs,
        params,
        polymorphic_shapes=polymorphic_shapes,
        polymorphic_constraints=polymorphic_constraints,
        examples=examples,
    )
    with publishing_model(path, "TFLite", signature, tolerance) as file:
        graph = _Graph(file)
        # A quantized model is allowed errors, which could hide a wrong conversion.
        report = graph.write(None, None)
        if quantize:
            advice = _QUANTIZATIONS[quantize]
            report = graph.write(
                quantize, Reduction(f'quantize="{quantize}"', advice, _RUINOUS_ERROR)
            )
    return report


def lite_program(function: TracedSignature) -> Program:
    """The signature's JAX program for TFLite, with all of its weights frozen."""
    parameters = function.traced.parameters
    frozen = {i: Weight(p.name, p.value, p.key) for i, p in enumerate(parameters)}
    with function.dtypes():
        program = Program(function.traced.jaxpr, profiles.LITE, frozen=frozen)
        sweep(program.graph, [hide_normalization])
    if (size := sum(weight.value.nbytes for weight in program.weights)) >= _MAX_BYTES:
        raise ConversionError(
            f"the weights take {size / 2**30:.1f} GiB, but TFLite's converter holds 2 GiB."
        )
    return program


class _Graph:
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

    def write(self, quantize: str | None, reduction: Reduction | None) -> FileReport:
        content = self._convert(quantize)
        operators = list(read_operators(content))
        missing = collections.defaultdict[str, str](str)
        for op in operators:
            if op.is_custom:
                missing[f"TFLite has no builtin {op.name} for these types"] += self._names(op)
        if missing:
            self._refuse(missing, quantize)
        try:
            report = self._file.write(content, LiteRtEngine, reduction)
        except EngineError as error:
            failed = re.findall(r"Node number (\d+) \((\w+)\)", str(error.__cause__))[:1]
            names = [self._names(op) for op in operators if (str(op.index), op.name) in failed]
            cause = str(error).partition("Node number")[0] or error
            self._refuse({f"LiteRT fails: {cause}": "".join(names)})
        counts = collections.Counter(op.name for op in operators)
        return dataclasses.replace(report, quantize=quantize, ops=dict(counts.most_common()))

    def _convert(self, quantize: str | None) -> bytes:
        converter = tf.lite.TFLiteConverter.from_concrete_functions([self._serve], tf.Module())
        # An op without a builtin then comes back by name, and not as pages of MLIR on stderr.
        converter.allow_custom_ops = True
        if quantize != "int8":  # whose ranges must be finite
            keep_infinities(converter)
        if quantize:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if quantize == "float16":
            converter.target_spec.supported_types = [tf.float16]
        if quantize == "int8":
            requests = self._file.reference.requests(self._file.function)
            converter.representative_dataset = lambda: iter(requests)
        try:
            return converter.convert()
        except (ConverterError, RuntimeError, ValueError) as error:
            cause = re.search(r"error: (.*)", str(error))
            names = str(getattr(error, "errors", "")) + str(error)
            self._refuse({cause[1] if cause else brief(error): names}, quantize)

    def _names(self, op: _Operator) -> str:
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

    def _refuse(self, names_by_cause: dict[str, str], quantize: str | None = None) -> NoReturn:
        lines = [
            f"  {source}: {cause:.200}\n"
            for cause, names in names_by_cause.items()
            for source in self._sources(names) or ["the model"]
        ]
        advice = _QUANTIZATIONS[quantize] if quantize else "Write them with other operations."
        text = "".join(lines[:_MAX_LINES])
        raise ConversionError(f"these equations do not work in TFLite:\n{text}{advice}") from None


def _number_nodes(program: Program) -> list[tuple[core.JaxprEqn, ...]]:
    """Puts a number in the names of each node's ops, and returns the equations by number."""
    nodes = [node for node in program.graph.walk() if node.site.equations]
    for number, node in enumerate(nodes):
        node.site = node.site._replace(scope=f"{node.site.scope}/eqn{number}")
    return [node.site.equations for node in nodes]


@dataclasses.dataclass(frozen=True)
class _Operator:
    index: int  # in its subgraph
    name: str
    is_custom: bool
    output: str


def read_operators(content: bytes) -> Iterator[_Operator]:
    schema = import_extra("ai_edge_litert.schema_py_generated", "tflite")
    builtins = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    model = schema.Model.GetRootAs(content)
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for index in range(graph.OperatorsLength()):
            op = graph.Operators(index)
            code = model.OperatorCodes(op.OpcodeIndex())
            custom = (code.CustomCode() or b"").decode()
            output = graph.Tensors(op.Outputs(0)).Name().decode() if op.OutputsLength() else ""
            yield _Operator(index, custom or builtins[code.BuiltinCode()], bool(custom), output)
