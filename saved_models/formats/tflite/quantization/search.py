"""Finding the parts of a model that lose its accuracy, and keeping those wider."""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence

from .calibration import Calibration
from .network import Layer, Place, Weight
from .plan import (
    Plan,
    can_be_dynamic,
    can_be_integer,
    integer_ops,
    last_layers,
    rounded_tensors,
)
from .rewriting import Rewriter
from .trials import Trials

# The error to aim for. At 2% of the scores' spread, a classifier changes about 2% of its labels.
_GOAL = 0.02
# For each error of the weights, the share of them that may be kept wide to get below it.
_WIDE_SHARES = {0.7 * _GOAL: 0.08, 0.05: 0.3}
# What a share of the arithmetic is worth, against the same share of the file.
_COST_OF_TIME = 0.2
# What widening a tensor costs for each value, in multiplications.
_COST_OF_A_VALUE = 16


def choose(
    rewriter: Rewriter, trials: Trials, calibration: Calibration, is_16_bit: bool
) -> tuple[Plan, dict[Weight, float]]:
    """The plan, and the noise that each weight's layers have if they are not kept wider.

    Weights come first, since a wide one costs space, and a wide activation only time.
    """
    network = rewriter.network
    layers = list(network.layers.values())
    asked = [layer for layer in layers if can_be_integer(layer, rewriter.grids)]
    needed = {layer.weight for layer in asked}
    weights = [weight for weight in network.weights if weight in needed or not weight.is_small]
    noises = trials.noises(Plan(), "rounded", weights)
    wide = _weights_to_keep_wide(noises, calibration)
    rounded = {weight for weight in weights if weight not in wide}
    halved = {w for w in wide if not w.is_small and rewriter.halves(w) is not None}
    stored = Plan(rounded, halved)

    spent = sum(noises[weight] for weight in rounded)
    activations = _Activations(rewriter, trials, calibration, stored, asked, is_16_bit)
    plan = activations.plan(max(_GOAL**2 - spent, _GOAL**2 / 2, spent / 4))
    integer = {network.layers[op] for op in plan.integer if op in network.layers}
    unneeded = {w for w in rounded if w.is_small} - {layer.weight for layer in integer}
    for weight in noises:
        own = (activations.noise_of(layer) for layer in layers if layer.weight is weight)
        noises[weight] += max(own, default=0.0)
    return dataclasses.replace(plan, rounded=rounded - unneeded), noises


def _weights_to_keep_wide(noises: Mapping[Weight, float], calibration: Calibration) -> set[Weight]:
    """Those with the most noise for their space and time, while the file stays about as small."""
    wide, left, used = set[Weight](), sum(noises.values()), 0
    total = sum(weight.value.size for weight in noises)
    work = collections.defaultdict[Weight, float](float)
    for layer in calibration.rows:
        work[layer.weight] += calibration.products(layer)
    all_work = 1 + sum(work.values())
    costs = {w: w.value.size / total + _COST_OF_TIME * work[w] / all_work for w in noises}
    ranked = sorted(noises, key=lambda weight: -noises[weight] / costs[weight])
    for error, share in _WIDE_SHARES.items():
        for weight in ranked:
            size = 0 if weight.is_small else weight.value.size
            is_worth_it = left > error**2 and noises[weight] > left / (10 * len(noises))
            if is_worth_it and weight not in wide and used + size <= share * total:
                wide.add(weight)
                left, used = left - noises[weight], used + size
    return wide


class _Activations:
    """A layer computes with fixed ranges, else with those of each call, else in float32."""

    def __init__(
        self,
        rewriter: Rewriter,
        trials: Trials,
        calibration: Calibration,
        stored: Plan,
        asked: Collection[Layer],
        is_16_bit: bool,
    ) -> None:
        self._network, self._grids = rewriter.network, dict(rewriter.grids)
        self._trials, self._calibration, self._stored = trials, calibration, stored
        layers = [x for x in self._network.layers.values() if x.weight in stored.rounded]
        self._fixed = [layer for layer in layers if layer in asked]
        self._dynamic = [] if is_16_bit else list(filter(can_be_dynamic, layers))
        if not is_16_bit:
            # A fixed range would clip the top scores of any input that beats the examples' own.
            last = last_layers(self._network)
            self._fixed = [layer for layer in self._fixed if layer not in last]
        self._noises: dict[Place | Layer, float] = {}

    def plan(self, allowed: float) -> Plan:
        """Widens what has the most noise for the time that it saves, until little is left."""
        while True:
            grids = self._grids
            fixed = [x for x in self._fixed if x.input in grids and x.output in grids]
            ops = integer_ops(self._network, fixed, grids)
            tensors = list(dict.fromkeys(rounded_tensors(self._network, ops)))
            dynamic = [layer for layer in self._dynamic if layer not in fixed]
            self._measure("disturbed", tensors)
            self._measure("dynamic", dynamic)
            parts: list[Place | Layer] = [*tensors, *dynamic]
            if sum(self._noises[part] for part in parts) <= allowed:
                return dataclasses.replace(self._stored, dynamic=dynamic, integer=ops)
            worst = max(parts, key=lambda part: self._noises[part] / self._cost(part, fixed))
            if isinstance(worst, Layer):
                self._dynamic.remove(worst)
            else:
                del grids[worst]
                if len(self._dynamic) > self._trials.most_runs:  # too many to try one by one
                    self._measure("dynamic", self._dynamic)

    def noise_of(self, layer: Layer) -> float:
        fixed = sum(self._noises.get(tensor, 0.0) for tensor in (layer.input, layer.output))
        return max(fixed, self._noises.get(layer, 0.0))

    def _measure(self, field: str, parts: Sequence[Place | Layer]) -> None:
        unknown = [part for part in parts if part not in self._noises]
        self._noises |= self._trials.noises(self._stored, field, unknown)

    def _cost(self, part: Place | Layer, fixed: list[Layer]) -> float:
        if isinstance(part, Layer):
            layers = [part]
        else:
            layers = [layer for layer in fixed if part in (layer.input, layer.output)]
        values = sum(self._calibration.rows[x] * x.input_channels for x in layers)
        return 1 + sum(map(self._calibration.products, layers)) + _COST_OF_A_VALUE * values
