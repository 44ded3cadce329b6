"""Three networks in ONNX, and as plain SavedModels through other projects' converters.

TensorFlow.js needs an environment of its own: JAX2TF_TFJS_PYTHON names a Python with tensorflowjs,
and NODE_PATH a folder with @tensorflow/tfjs.
"""

import json
import os
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

import jax2tf
from tests.support.arrays import normal
from tests.support.targets import Exported

pytestmark = pytest.mark.slow


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu6(nn.BatchNorm(use_running_average=True)(nn.Conv(4, (3, 3), 2)(x)))
        x += nn.hard_swish(nn.Conv(4, (3, 3), feature_group_count=4)(x))
        x = nn.max_pool(nn.relu(nn.ConvTranspose(4, (3, 3), (2, 2))(x)), (2, 2), (2, 2))
        return nn.softmax(nn.Dense(3)(nn.silu(nn.GroupNorm(2)(x)).mean((1, 2))))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.LayerNorm()(nn.Embed(10, 8)(ids))
        x += nn.SelfAttention(2)(x, mask=(ids > 0)[:, None, None, :])
        x += nn.Dense(8)(nn.gelu(nn.Dense(16)(nn.LayerNorm()(x)), approximate=False))
        x += nn.Dense(8)(nn.gelu(nn.Dense(16)(nn.RMSNorm()(x))))
        return nn.log_softmax(nn.gelu(nn.Dense(3)(x[:, 0]), approximate=False))


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.RNN(nn.OptimizedLSTMCell(4))(x).sum(1)


# Each model's inputs, which come in two sizes.
MODELS = {
    "convnet": (ConvNet(), [normal(1, 8, 8, 3), normal(4, 8, 8, 3)]),
    "transformer": (Transformer(), [np.int32([[1, 5, 9]]), np.int32([[3, 7, 0, 0], [2, 4, 6, 8]])]),
    "recurrent": (Recurrent(), [normal(1, 3, 2), normal(4, 6, 2)]),
}

TFJS_CLIENT = """
const tf = require("@tensorflow/tfjs"), fs = require("fs");
const [folder, requests] = [process.argv[1], JSON.parse(fs.readFileSync(0))];
const read = (name) => new Uint8Array(fs.readFileSync(`${folder}/${name}`)).buffer;
const weights = (all) => [all.flatMap((g) => g.weights), all.flatMap((g) => g.paths).map(read)];
(async () => {
  const json = JSON.parse(fs.readFileSync(`${folder}/model.json`));
  const load = () => tf.io.getModelArtifactsForJSON(json, weights);
  const model = await tf.loadGraphModel({load});
  const answers = [];
  for (const [values, dtype] of requests)
    answers.push(await (await model.executeAsync(tf.tensor(values, undefined, dtype))).array());
  console.log(JSON.stringify(answers));
})();
"""


def environment(name):
    return os.environ.get(name) or pytest.skip(f"{name} is not set")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module", params=MODELS)
def network(request):
    """A model with its weights and its input's spec, then requests and JAX's answers."""
    model, inputs = MODELS[request.param]
    shapes = jax.eval_shape(model.init, jax.random.key(0), inputs[0])
    params = jax.tree.map(lambda leaf: abs(normal(*leaf.shape)) - 0.7 * (leaf.ndim > 1), shapes)
    shape = [a if a == b else None for a, b in zip(inputs[0].shape, inputs[1].shape)]
    spec = tf.TensorSpec(shape, inputs[0].dtype, "x")
    return model, params, spec, inputs, [jax.jit(model.apply)(params, x) for x in inputs]


@pytest.fixture(scope="module")
def saved(network, tmp_path_factory):
    model, params, spec, inputs, wanted = network
    report = jax2tf.save(tmp_path_factory.mktemp("saved"), model, [spec], params, backend="tf")
    return report.path, inputs, wanted


def test_save_onnx(network, tmp_path):
    model, params, spec, inputs, wanted = network
    exported = Exported("onnx", tmp_path, model, [spec], params=params)
    for x, want in zip(inputs, wanted):
        np.testing.assert_allclose(exported(x)[0], want, 1e-4, 1e-5)


def test_tf2onnx(saved, tmp_path):
    (path, inputs, wanted), file = saved, tmp_path / "model.onnx"
    options = ("--saved-model", path, "--output", file, "--opset", 18)
    run(sys.executable, "-m", "tf2onnx.convert", *options)
    session = onnxruntime.InferenceSession(file)
    for x, want in zip(inputs, wanted):
        np.testing.assert_allclose(session.run(["output_0"], {"x": x})[0], want, 1e-4, 1e-5)


def test_tfjs(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")  # whose fused ops TensorFlow.js lacks
    path, inputs, wanted = saved
    python = environment("JAX2TF_TFJS_PYTHON")
    run(
        python,
        "-m",
        "tensorflowjs.converters.converter",
        "--input_format=tf_saved_model",
        path,
        tmp_path,
    )
    requests = json.dumps([(x.tolist(), x.dtype.name) for x in inputs])
    answers = json.loads(run("node", "-e", TFJS_CLIENT, tmp_path, input=requests))
    for got, want in zip(answers, wanted, strict=True):
        np.testing.assert_allclose(got, want, 1e-4, 1e-5)
