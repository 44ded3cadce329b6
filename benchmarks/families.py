"""The models that are timed. `MODELS[name]()` builds one."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import tensorflow as tf

from benchmarks._model import TOKEN_IDS, Model, floats, ids, random_inputs
from benchmarks.networks import by_hand, held_out, linen, modules
from examples import hub, minilm, mobilenet


def random_weights(shapes: Any, output_axis: int) -> Any:
    """Weights like trained ones. Initializers give zeros and ones, which a converter could drop."""
    random = np.random.default_rng(0)

    def draw(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        noise = random.standard_normal(leaf.shape, np.float32)
        if jax.tree_util.keystr(path[-1:], simple=True) in ("bias", "mean"):
            return noise / 10
        if noise.ndim == 1:
            return np.exp(noise / 10)
        return noise * (noise.shape[output_axis] / noise.size) ** 0.5

    return jax.tree.map_with_path(draw, shapes)


def from_linen(module: nn.Module, *inputs: tf.TensorSpec, large: int, dense: bool = False) -> Model:
    shapes = jax.eval_shape(module.init, jax.random.key(0), *random_inputs(inputs, 1))
    fn = lambda params, *inputs: module.apply(params, *inputs)
    return Model(fn, random_weights(shapes, output_axis=-1), inputs, (1, large), dense)


def from_equinox(network: type, images: tf.TensorSpec, large: int, dense: bool = False) -> Model:
    outline = eqx.filter_eval_shape(network, jax.random.key(0))
    shapes, static = eqx.partition(outline, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    fn = lambda params, images: jax.vmap(eqx.combine(params, static))(images)
    return Model(fn, random_weights(shapes, output_axis=0), [images], (1, large), dense)


def pretrained_mobilenet() -> Model:
    return Model(mobilenet.mobilenet, hub.weights(mobilenet.MODEL), [floats(224, 224, 3)], (1, 8))


def pretrained_minilm() -> Model:
    return Model(minilm.minilm, hub.weights(minilm.MODEL), [ids(128), ids(128)], (1, 8), dense=True)


def padded_minilm() -> Model:
    """Random masks are all true, and so are skipped. This one hides a quarter of the tokens."""
    model = pretrained_minilm()
    fn = lambda params, input_ids, mask: model.fn(params, input_ids, mask > TOKEN_IDS // 4)
    return dataclasses.replace(model, fn=fn)


def decoder() -> Model:
    return Model(by_hand.generate, by_hand.decoder_params(), [ids(32)], (1, 16))


def pendulum() -> Model:
    params = {"gravity": np.array(9.81, np.float32), "drag": np.array(0.3, np.float32)}
    return Model(by_hand.pendulum, params, [floats(2)], (1, 1024))


FAMILIES: dict[str, dict[str, Callable[[], Model]]] = {
    "depthwise": {
        "mobilenet": pretrained_mobilenet,
        "efficientnet": partial(from_equinox, modules.EfficientNet, floats(3, 160, 160), large=8),
    },
    "convnet": {
        "resnet": partial(from_linen, linen.ResNet18(), floats(224, 224, 3), large=8, dense=True),
    },
    "unet": {"unet": partial(from_equinox, modules.UNet, floats(3, 96, 96), large=8, dense=True)},
    "encoder": {
        "minilm": pretrained_minilm,
        "minilm-padded": padded_minilm,
        "vit": partial(
            from_linen, linen.VisionTransformer(), floats(224, 224, 3), large=8, dense=True
        ),
    },
    "decoder": {"llama": decoder},
    "ranker": {
        "ranker": partial(from_linen, linen.Ranker(), ids(8), ids(20), floats(13), large=1024),
    },
    "recurrent": {"lstm": partial(from_linen, linen.LstmTagger(), floats(100, 80), large=32)},
    "numerical": {"pendulum": pendulum},
}
# These show how far the gains carry over to other programs, so nothing may be tuned to them.
HELD_OUT: dict[str, Callable[[], Model]] = {
    "conformer": partial(from_linen, held_out.Conformer(), floats(200, 80), large=8),
    "graph": partial(from_linen, held_out.GraphNetwork(), floats(128, 16), ids(512, 2), large=16),
    "mixer": partial(from_linen, held_out.Mixer(), floats(96, 96, 3), large=8),
    "gru": partial(from_linen, held_out.GruClassifier(), ids(64), large=32),
    "forecaster": partial(from_linen, held_out.Forecaster(), floats(256, 8), large=16),
    "kalman": partial(from_linen, held_out.KalmanFilter(), floats(200), large=256),
}
FAMILIES |= {name: {name: build} for name, build in HELD_OUT.items()}
MODELS = {name: build for family in FAMILIES.values() for name, build in family.items()}


def select(names: Sequence[str]) -> list[tuple[str, str]]:
    """The (family, model) pairs that `names` covers; all of them if it is empty."""
    if unknown := set(names) - {*FAMILIES, *MODELS}:
        raise ValueError(f"no model {unknown.pop()!r}; choose from {[*FAMILIES, *MODELS]}.")
    pairs = [(family, name) for family, models in FAMILIES.items() for name in models]
    return [pair for pair in pairs if not names or not set(names).isdisjoint(pair)]
