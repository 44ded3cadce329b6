"""A model from `load` keeps its names when it is saved again."""

import pytest
import tensorflow as tf

import jax2tf
from jax2tf.saved_models.store.inspect import inspect

VECTOR = tf.TensorSpec([None])


def names(report):
    signature = report.signatures["serving_default"]
    return list(signature.inputs), list(signature.outputs)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    inputs = [tf.TensorSpec([None], name="zeta.1"), {"ids": VECTOR}]
    fn = lambda x, batch: {"gap": x - batch["ids"], "pair": (x, -x)}
    return jax2tf.save(tmp_path_factory.mktemp("names"), fn, inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "signature, inputs",
    [
        (None, [VECTOR, {"ids": VECTOR}]),
        ("serving_default", [VECTOR, VECTOR]),
        ("serving_default", [{"zeta.1": VECTOR, "batch_ids": VECTOR}]),
    ],
)
def test_a_model_of_ours(tmp_path, original, signature, inputs):
    report = jax2tf.save(tmp_path, jax2tf.load(original.path, signature), inputs)
    assert names(report) == (["batch_ids", "zeta.1"], ["gap", "pair_0", "pair_1"])
    served = tf.saved_model.load(report.path).signatures["serving_default"]
    assert served(batch_ids=tf.ones(1), zeta_1=tf.fill([1], 3.0))["gap"].numpy().tolist() == [2]


def test_a_model_from_tensorflow(tmp_path):
    module = tf.Module()
    specs = [VECTOR, tf.TensorSpec([None], name="offset"), {"a": VECTOR, "b": VECTOR}]
    fn = lambda image, shift, more: image + shift + more["a"] * more["b"]
    module.__call__ = tf.function(fn, input_signature=specs, autograph=False)
    tf.saved_model.save(module, str(tmp_path / "old"), module.__call__)
    model = jax2tf.load(tmp_path / "old")
    report = jax2tf.save(tmp_path / "new", model, [VECTOR, VECTOR, specs[2]])
    assert names(report) == names(inspect(tmp_path / "old"))
    one = tf.ones(1)
    again = tf.saved_model.load(report.path)
    assert again(image=one, shift=one, more={"a": one, "b": one}).numpy().tolist() == [3]
