"""What `save_tflite(quantize=...)` costs real models, on inputs that it was not given."""

import jax
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import jax2tf
from benchmarks import _language, _photos
from examples import hub, imagenet, minilm, mobilenet, resnet
from tests.support.lite import batch

pytestmark = pytest.mark.slow


def share_of_weights(report, params):
    return report.size / sum(leaf.nbytes for leaf in jax.tree.leaves(params))


@pytest.mark.parametrize(
    ("network", "name"),
    [(resnet.resnet, resnet.MODEL), (mobilenet.mobilenet, mobilenet.MODEL)],
    ids=["resnet", "mobilenet"],
)
def test_an_int8_classifier_keeps_its_top_classes(tmp_path, network, name):
    params, inputs = hub.weights(name), [batch(imagenet.SIZE, imagenet.SIZE, 3)]
    examples = [(image[None],) for image in _photos.crops(_photos.FOR_CALIBRATION, 16)]
    report = jax2tf.save_tflite(tmp_path / "m.tflite", network, inputs, params, "int8", examples)
    assert share_of_weights(report, params) < 0.3
    run, reference = Interpreter(str(report.path)).get_signature_runner(), jax.jit(network)
    kept = [
        run(images=image)["output_0"].argmax() == reference(params, image).argmax()
        for image in _photos.crops(_photos.FOR_JUDGING, 100)[:, None]
    ]
    assert np.mean(kept) >= 0.95


def test_int8_minilm_keeps_its_embeddings(tmp_path):
    params = hub.weights(minilm.MODEL)
    report = jax2tf.save_tflite(
        tmp_path / "m.tflite",
        minilm.minilm,
        minilm.INPUTS,
        params,
        "int8",
        [minilm.tokenize(_language.SENTENCES[:3])],
        polymorphic_shapes=minilm.SHAPES,
        polymorphic_constraints=minilm.CONSTRAINTS,
    )
    assert share_of_weights(report, params) < 0.3
    ids, mask = minilm.tokenize(_language.SENTENCES[3:])
    run = Interpreter(str(report.path)).get_signature_runner()
    want = jax.jit(minilm.minilm)(params, ids, mask)["embedding"]
    assert (run(input_ids=ids, attention_mask=mask)["embedding"] * want).sum(1).min() > 0.99
