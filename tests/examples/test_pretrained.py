"""The examples on their real weights.

SavedModels run in TensorFlow's C++ loader, in a process without JAX and with XLA disabled, on
inputs of other sizes than those that `save` checked.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tensorflow_text
from ai_edge_litert.interpreter import Interpreter
from huggingface_hub import hf_hub_download

import jax2tf
from examples import gpt2, hub, imagenet, minilm, mobilenet, resnet, vit
from examples.text import write
from jax2tf.saved_models.store.op_libraries import TEXT
from tests import test_docs
from tests.support import cpp_loader
from tests.support.serving import serving

pytestmark = pytest.mark.slow

PHOTOS = ("coffee.png", "rocket.jpg", "chelsea.png")
SENTENCES = [
    "A man is eating bread.",
    "Someone has a meal.",
    "The stock market fell sharply today.",
]
TEXT_OPS = sorted(Path(tensorflow_text.__file__).parent.glob(TEXT.files))
IMAGES = [tf.TensorSpec([None, imagenet.SIZE, imagenet.SIZE, 3])]


@pytest.fixture(scope="module")
def files():
    return np.array([imagenet.photo(name) for name in PHOTOS], object)


@pytest.fixture(scope="module")
def images(files):
    return imagenet.decode(tf.constant(files)).numpy()


@pytest.fixture(scope="module")
def text_models(tmp_path_factory):
    """Runs the manual's page on text, whole, and gives the folder of the models that it saved."""
    folder = tmp_path_factory.mktemp("text")
    test_docs.run_examples(test_docs.ROOT / "docs/text.md", folder, with_weights=True)
    return folder / "models"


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


def test_minilm_agrees_with_jax_and_with_its_onnx_twin(text_models):
    sentences = [*SENTENCES, "", "Crème brûlée à 東京 😀"]
    request = (text_models / "embedder/1", "serving_default", {"sentence": sentences})
    got = cpp_loader.run_all([request], op_libraries=TEXT_OPS)[0]["embedding"]
    ids, mask = minilm.tokenize(sentences)
    assert_close(got, jax.jit(minilm.minilm)(hub.weights(minilm.MODEL), ids, mask)["embedding"])

    twin = onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    )
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    tokens = twin.run(None, {name: array.astype(np.int64) for name, array in feeds.items()})[0]
    total = (tokens * mask[..., None]).sum(1)
    assert_close(got, total / np.linalg.norm(total, axis=1, keepdims=True))
    assert got[0] @ got[1] > got[0] @ got[2] + 0.2


def test_distilgpt2_writes_in_a_batch_what_jax_writes_for_each_prompt_alone(text_models):
    prompts = ["", "The", "The", "Café in 東京 😀"]
    inputs = {"prompt": prompts, "seed": [0, 1, 2, 3]}
    params, tokenizer = jax.device_put(gpt2.weights()), hub.tokenizer(gpt2.MODEL)
    complete, want = jax.jit(write.complete), []
    for prompt, seed in zip(*inputs.values()):
        ids = np.int32([tokenizer.encode(prompt).ids or [write.END]])
        (tokens,) = complete(params, ids, np.int32([ids.size]), np.int32([seed])).tolist()
        want.append(tokenizer.decode([token for token in tokens if token != write.END]))
    assert want[1] != want[2]

    request = (text_models / "writer/1", "serving_default", inputs)
    (answer,) = cpp_loader.run_all([request], op_libraries=TEXT_OPS)
    assert [text.decode() for text in answer["text"]] == want
    with serving(text_models / "writer", rest_api_timeout_in_ms=120_000) as client:
        assert client.post({"inputs": inputs}) == (200, {"outputs": want})
        status, reply = client.post({"inputs": {"prompt": ["word " * 1004], "seed": [0]}})
        assert status == 400 and "1004" in reply["error"]


def test_a_narrow_gpt2_writes_the_same_tokens(tmp_path, monkeypatch):
    params, rng = gpt2.weights(), np.random.default_rng(0)
    params["h"] = {"0": params["h"]["0"]}
    narrow = lambda shape: [size // 32 if size % 768 == 0 else size for size in shape]
    params = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.3, narrow(x.shape))), params)
    monkeypatch.setattr(gpt2, "weights", lambda: params)
    gpt2.export(tmp_path, backend="tf")
    prompt = np.concatenate([gpt2.tokenize(f"The best {x} is") for x in ("city", "food")])
    got = cpp_loader.run(tmp_path, {"prompt": prompt, "seed": 2})["tokens"]
    np.testing.assert_array_equal(got, jax.jit(gpt2.generate)(params, prompt, 2)["tokens"])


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
