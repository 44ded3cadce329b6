"""The examples on their real weights.

SavedModels run in TensorFlow's C++ loader, in a process without JAX and with XLA disabled, on
inputs of other sizes than those that `save` checked.
"""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from huggingface_hub import hf_hub_download

import jax2tf
from examples import gpt2, hub, imagenet, minilm, mobilenet, resnet, vit
from tests.support import cpp_loader

pytestmark = pytest.mark.slow

PHOTOS = ("coffee.png", "rocket.jpg", "chelsea.png")
SENTENCES = [
    "A man is eating bread.",
    "Someone has a meal.",
    "The stock market fell sharply today.",
]
IMAGES = [tf.TensorSpec([None, imagenet.SIZE, imagenet.SIZE, 3])]


@pytest.fixture(scope="module")
def files():
    return np.array([imagenet.photo(name) for name in PHOTOS], object)


@pytest.fixture(scope="module")
def images(files):
    return imagenet.decode(tf.constant(files)).numpy()


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("module", "network"),
    [(mobilenet, mobilenet.mobilenet), (resnet, resnet.resnet), (vit, vit.vit)],
    ids=["mobilenet", "resnet", "vit"],
)
def test_classifiers_name_photos_as_jax_does(tmp_path, files, images, module, network):
    params = hub.weights(module.MODEL)
    assert not imagenet.export(tmp_path, network, params).needs_xla
    answer = cpp_loader.run(tmp_path, {"images": files})
    scores, classes = jax.lax.top_k(jax.nn.softmax(jax.jit(network)(params, images)), 5)
    assert_close(answer["scores"], scores)
    labels = answer["labels"].astype(str)
    np.testing.assert_array_equal(labels, np.array(imagenet.labels())[classes])
    assert labels[0, 0] in ("espresso", "cup")
    assert labels[2, 0] in ("Egyptian cat", "tiger cat", "tabby")


def test_minilm_agrees_with_jax_and_with_its_onnx_twin(tmp_path):
    assert not minilm.export(tmp_path).needs_xla
    ids, mask = minilm.tokenize(SENTENCES)
    got = cpp_loader.run(tmp_path, {"input_ids": ids, "attention_mask": mask})["embedding"]
    assert_close(got, jax.jit(minilm.minilm)(hub.weights(minilm.MODEL), ids, mask)["embedding"])

    twin = onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    )
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    tokens = twin.run(None, {name: array.astype(np.int64) for name, array in feeds.items()})[0]
    total = (tokens * mask[..., None]).sum(1)
    assert_close(got, total / np.linalg.norm(total, axis=1, keepdims=True))
    assert got[0] @ got[1] > got[0] @ got[2] + 0.2


def test_distilgpt2_writes_the_same_tokens(tmp_path):
    assert not gpt2.export(tmp_path).needs_xla
    one = gpt2.tokenize("The")
    two = np.concatenate([gpt2.tokenize(f"The best {x} in the world is") for x in ("city", "food")])
    requests = [(one, 1), (two, 2), (two, 3)]
    answers = cpp_loader.run_all(
        [(tmp_path, "serving_default", {"prompt": p, "seed": seed}) for p, seed in requests]
    )
    params, generate = gpt2.weights(), jax.jit(gpt2.generate)
    for (prompt, seed), answer in zip(requests, answers):
        np.testing.assert_array_equal(answer["tokens"], generate(params, prompt, seed)["tokens"])
    assert (answers[1]["tokens"] != answers[2]["tokens"]).any()


def assert_same_gradient(loss, params, *args):
    """Of every weight, from TensorFlow's tape over a graph that holds no XLA op."""
    variables = jax.tree.map(tf.Variable, params)
    converted = jax2tf.convert(loss, backend="tf")

    @tf.function(autograph=False)
    def gradient():
        with tf.GradientTape() as tape:
            value = converted(variables, *args)
        return tape.gradient(value, variables, unconnected_gradients="zero")

    assert (
        b"XlaCallModule"
        not in gradient.get_concrete_function().graph.as_graph_def().SerializeToString()
    )
    wanted = jax.jit(jax.grad(loss))(params, *args)
    # Some gradients are zero but for rounding, such as that of a key's bias.
    floor = 1e-6 * max(abs(leaf).max() for leaf in jax.tree.leaves(wanted))
    for (path, want), got in zip(jax.tree.leaves_with_path(wanted), jax.tree.leaves(gradient())):
        error = np.linalg.norm(tf.convert_to_tensor(got) - np.asarray(want))
        assert error <= 1e-4 * np.linalg.norm(want) + floor, jax.tree_util.keystr(path)


def test_the_gradient_of_a_convnet(images):
    loss = lambda params, x: -jax.nn.log_softmax(resnet.resnet(params, x))[:, 0].mean()
    assert_same_gradient(loss, hub.weights(resnet.MODEL), images[:2, ::4, ::4])


def test_the_gradient_of_a_transformer():
    def loss(params, ids, mask):
        first, second, third = minilm.minilm(params, ids, mask)["embedding"]
        return jnp.dot(first, third - second)

    assert_same_gradient(loss, hub.weights(minilm.MODEL), *minilm.tokenize(SENTENCES))


def test_mobilenet_in_litert(tmp_path, images):
    params = hub.weights(mobilenet.MODEL)
    save = lambda name, quantize: jax2tf.save_tflite(
        tmp_path / name, mobilenet.mobilenet, IMAGES, params, quantize, [images[:1], images]
    )
    report = save("float.tflite", None)
    want = jax.jit(mobilenet.mobilenet)(params, images)
    run = Interpreter(str(report.path)).get_signature_runner()
    for rows in (2, 3):
        assert_close(run(images=images[:rows])["output_0"], want[:rows])

    small = save("int8.tflite", "int8")
    logits = Interpreter(str(small.path)).get_signature_runner()(images=images)["output_0"]
    assert small.size < 0.3 * report.size
    assert imagenet.labels()[logits[0].argmax()] == "espresso"


def test_minilm_in_litert(tmp_path):
    params = hub.weights(minilm.MODEL)
    report = jax2tf.save_tflite(
        tmp_path / "minilm.tflite",
        minilm.minilm,
        minilm.INPUTS,
        params,
        polymorphic_shapes=minilm.SHAPES,
        polymorphic_constraints=minilm.CONSTRAINTS,
    )
    run = Interpreter(str(report.path)).get_signature_runner()
    ids, mask = minilm.tokenize(SENTENCES)
    want = jax.jit(minilm.minilm)(params, ids, mask)["embedding"]
    for rows in (2, 3):
        assert_close(
            run(input_ids=ids[:rows], attention_mask=mask[:rows])["embedding"], want[:rows]
        )
