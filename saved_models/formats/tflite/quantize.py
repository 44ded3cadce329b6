"""Everything about `quantize`: a checked float file becomes a smaller one, checked again."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import numpy as np

from ...progress import begin_stage
from ...verify.accuracy import LayerError, Reduction
from ..model_file import FileReport, ModelFile
from .conversion import Conversion
from .flatbuffer import read_model, write_model
from .quantization.calibration import calibrate
from .quantization.network import Network, Weight
from .quantization.plan import Plan, choose_grids, possible_integers
from .quantization.rewriting import Rewriter
from .quantization.search import choose
from .quantization.trials import affordable_trials

type Quantize = Literal["float16", "dynamic", "int8", "int16x8"]

# Each quantization, and what to try if it ruins a model.
_QUANTIZATIONS = {
    "float16": "Leave quantize out",
    "dynamic": 'Try quantize="float16"',
    "int8": 'Try quantize="float16"',
    "int16x8": 'Try quantize="float16"',
}
# The type of the activations, where the examples give their ranges.
_ACTIVATIONS: dict[str, type[np.signedinteger]] = {"int8": np.int8, "int16x8": np.int16}
_RUINOUS_ERROR = 0.1
_WORST_LAYERS = 5


def check_quantize(quantize: Quantize | None, has_examples: bool) -> None:
    if quantize not in (None, *_QUANTIZATIONS):
        raise ValueError(
            f"quantize must be None or one of {list(_QUANTIZATIONS)}, but got {quantize!r}."
        )
    if quantize in _ACTIVATIONS and not has_examples:
        raise ValueError(
            f'quantize="{quantize}" takes its ranges from examples. Pass some real inputs.'
        )


def write_quantized(
    file: ModelFile, content: bytes, quantize: Quantize, conversion: Conversion
) -> FileReport:
    """Writes the quantized form of the float file `content`, if it is close enough to JAX."""
    begin_stage("Quantizing")
    network = Network(read_model(content), any_constant=quantize == "float16")
    if quantize == "float16":
        rewriter, noises = Rewriter(network, {}, {}), dict[Weight, float]()
        large = [weight for weight in network.weights if not weight.is_small]
        plan = Plan(halved={weight for weight in large if rewriter.halves(weight) is not None})
    else:
        rewriter, plan, noises = _plan_integers(file, network, _ACTIVATIONS.get(quantize))
    if not plan.rounded and not plan.halved:
        file.warnings.append(
            f'quantize="{quantize}" changed nothing, since the model has no large weight that '
            "can be rounded."
        )
    worst = [
        LayerError(
            _name(network, weight, conversion.sources.named_in),
            noises[weight] ** 0.5,
            _treatment(network, plan, weight, quantize),
        )
        for weight in sorted(noises, key=noises.__getitem__, reverse=True)[:_WORST_LAYERS]
        if noises[weight]
    ]
    advice = f"{_QUANTIZATIONS[quantize]}, or pass the error that you accept as tolerance."
    if worst:
        advice += " The layers that lose most are:" + "".join(f"\n  {layer}" for layer in worst)
    reduction = Reduction(f'quantize="{quantize}"', advice, _RUINOUS_ERROR)
    report = conversion.write(write_model(rewriter.rewrite(plan)), reduction)
    return dataclasses.replace(report, quantize=quantize, worst_layers=worst)


def _plan_integers(
    file: ModelFile, network: Network, activations: type[np.signedinteger] | None
) -> tuple[Rewriter, Plan, dict[Weight, float]]:
    cases = file.reference.cases()
    calibration = calibrate(network, possible_integers(network) if activations else (), cases)
    grids = choose_grids(network, calibration, activations) if activations else {}
    # The means of made-up inputs say nothing about real ones.
    is_real = all(function.signature.examples is not None for function in file.functions)
    rewriter = Rewriter(network, grids, calibration.means if is_real else {})
    begin_stage("Finding the layers that lose accuracy")
    trials = affordable_trials(rewriter, calibration, file.functions, cases)
    return rewriter, *choose(rewriter, trials, calibration, is_16_bit=activations is np.int16)


def _name(network: Network, weight: Weight, sources: Callable[[str], list[str]]) -> str:
    """The name of a weight, and the source line and module path of its layer."""
    index, position = weight.readers[0]
    graph = network.graphs[index]
    op = graph.ops[position]
    own = next(t for t in op.inputs if network.constants.get((index, t)) is weight)
    stored, result = ((graph.tensors[t].name or b"").decode() for t in (own, op.outputs[0]))
    lines = [*sources(result), *sources(stored)]
    products = [line for line in lines if line.startswith(("dot_general", "conv_general"))]
    name = stored.partition(";")[0]
    if not name or sources(name):  # The converter has named a small weight after its op.
        name = f"a weight of shape {weight.value.shape}"
    return ", ".join([name, *(products or lines)[:1]])


def _treatment(network: Network, plan: Plan, weight: Weight, quantize: Quantize) -> str:
    if weight not in plan.rounded:
        return "kept in float16" if weight in plan.halved else "kept in float32"
    layers = {place: x for place, x in network.layers.items() if x.weight is weight}
    # Of several layers that share the weight, the widest is the one that lost the accuracy.
    others = [layer for place, layer in layers.items() if place not in plan.integer]
    if not layers or any(layer not in plan.dynamic for layer in others):
        return "int8 weights only"
    return "dynamic" if others else quantize
