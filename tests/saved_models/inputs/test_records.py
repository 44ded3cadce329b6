"""Serialized tf.train.Examples as inputs, and the signatures for Classify and Regress."""

import json
import shlex

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import jax2tf
from jax2tf.saved_models.capture.traced_signature import TracedSignature
from jax2tf.saved_models.store.commands import Request
from jax2tf.saved_models.verify import examples
from tests.support.saving import assert_same
from tests.support.serving import serving

io = tf.io
RECORDS = tf.TensorSpec([None], tf.string)
PAIR = {"x": io.FixedLenFeature([2], tf.float32)}
RECORD = tf.train.Example(features={"feature": {"x": {"float_list": {"value": [1, 2]}}}})


def parse(records):
    return io.parse_example(records, PAIR)["x"]


def feature(spec, then=lambda x: x):
    return lambda records: then(io.parse_example(records, {"f": spec})["f"])


def partitioned(partition):
    return feature(io.RaggedFeature(tf.float32, partitions=[partition]), lambda r: r.to_tensor())


def image(file):
    return tf.image.resize(io.decode_jpeg(file, channels=3), [2, 2])


def sequences(records):
    lists = {
        "dense": io.FixedLenSequenceFeature([3], tf.float32),
        "sparse": io.VarLenFeature(tf.int64),
        "ragged": io.RaggedFeature(tf.string),
    }
    context, steps, _ = io.parse_sequence_example(records, PAIR, lists)
    numbers = tf.strings.to_number(steps["ragged"]).to_tensor()
    return context["x"], steps["dense"], tf.sparse.to_dense(steps["sparse"]), numbers


PARSERS = {
    "matrix": feature(io.FixedLenFeature([2, 3], tf.int64)),
    "string": feature(io.FixedLenFeature([], tf.string), tf.strings.to_number),
    "default": feature(io.FixedLenFeature([], tf.float32, -1)),
    "padded": feature(io.FixedLenSequenceFeature([2], tf.float32, allow_missing=True)),
    "var_len": feature(io.VarLenFeature(tf.float32), tf.sparse.to_dense),
    "sparse": feature(io.SparseFeature("i", "v", tf.float32, 5), tf.sparse.to_dense),
    "ragged": feature(io.RaggedFeature(tf.int64), lambda r: (r.values, r.row_lengths())),
    "lengths": partitioned(io.RaggedFeature.RowLengths("n")),
    "splits": partitioned(io.RaggedFeature.RowSplits("n")),
    "uniform": partitioned(io.RaggedFeature.UniformRowLength(3)),
    "one_by_one": lambda s: tf.map_fn(
        lambda one: io.parse_single_example(one, PAIR)["x"], s, fn_output_signature=tf.float32
    ),
    "nested": feature(io.FixedLenFeature([], tf.string), tf.function(parse)),
    "image": feature(
        io.FixedLenFeature([], tf.string, ""),
        lambda files: tf.map_fn(image, files, fn_output_signature=tf.float32),
    ),
    "sequences": sequences,
}


@pytest.mark.parametrize("name", PARSERS)
def test_made_up_records_have_what_preprocess_parses(name):
    signature = jax2tf.Signature(lambda *args: args, [RECORDS], preprocess=PARSERS[name])
    requests = examples.requests(TracedSignature("f", signature))
    assert [len(records) for request in requests for records in request.values()] == [1, 3]
    parsed = [jax.tree.leaves(PARSERS[name](*map(tf.constant, r.values()))) for r in requests]
    assert all(np.any(one.numpy()) or np.any(other.numpy()) for one, other in zip(*parsed))
    if name == "default":
        assert (parsed[1][0].numpy() == -1).tolist() == [False, False, True]


def test_each_string_input_gets_what_its_own_reader_needs():
    def preprocess(record, file, number):
        return io.parse_single_example(record, PAIR), image(file), tf.strings.to_number(number)

    inputs = [tf.TensorSpec([], tf.string)] * 3
    function = TracedSignature("f", jax2tf.Signature(lambda *x: x, inputs, preprocess=preprocess))
    assert all(examples.is_accepted(function, r) for r in examples.requests(function))


def test_records_need_no_examples_and_answer_every_method(tmp_path):
    def labelled(scores):
        return {"classes": tf.broadcast_to(["a", "b"], tf.shape(scores)), "scores": scores}

    signatures = {
        "serving_default": jax2tf.Signature(jnp.sin, [RECORDS]),
        "classify": jax2tf.Signature(jax.nn.softmax, postprocess=labelled, method="classify"),
        "regress": jax2tf.Signature(lambda x: x.sum(1), [RECORDS], method="regress"),
    }
    report = jax2tf.save(tmp_path, signatures, preprocess=parse, version=1)
    assert report.signatures["regress"].rows_independent and not report.warnings
    records = np.array([RECORD.SerializeToString()], object)
    assert_same(tf.saved_model.load(report.path)(records), np.sin(np.float32([[1, 2]])))

    stored = SavedModel.FromString((report.path / "saved_model.pb").read_bytes())
    definitions = stored.meta_graphs[0].signature_def
    assert definitions["serving_default"].method_name == "tensorflow/serving/predict"
    for method, outputs in {"classify": {"classes", "scores"}, "regress": {"outputs"}}.items():
        assert definitions[method].method_name == f"tensorflow/serving/{method}"
        assert (set(definitions[method].inputs), set(definitions[method].outputs)) == (
            {"inputs"},
            outputs,
        )
    with serving(tmp_path) as client:
        assert client.predict(signature="regress", inputs=records)["outputs"].tolist() == [3]
        scores = client.predict(signature="classify", inputs=records)["scores"]
        assert_same(scores, jax.nn.softmax(np.float32([[1, 2]])))
        for method, result in {"classify": [["a", 0.5], ["b", 0.5]], "regress": 2}.items():
            body = json.dumps({"signature_name": method, "examples": [{"x": [1.0, 1.0]}]})
            status, reply = client.http(f"/v1/models/m:{method}", body)
            assert (status, json.loads(reply)) == (200, {"results": [result]})


def test_the_report_calls_a_signature_by_its_method(tmp_path):
    signature = jax2tf.Signature(lambda x: x.sum(1), preprocess=parse, method="regress")
    options = {"examples": [([RECORD.SerializeToString()],)], "store_examples": True}
    report = jax2tf.save(tmp_path, signature, version=1, backend="tf", **options)
    assert "Signature serving_default, for Regress" in str(report)
    _, _, body, url = shlex.split(report.commands["curl"])
    assert url.endswith(":regress") and body == '{"examples": [{"x": [1.0, 2.0]}]}'


def test_feature_lists_are_sent_to_predict():
    record = tf.train.SequenceExample(feature_lists={"feature_list": {"steps": {}}})
    inputs = {"inputs": np.array([record.SerializeToString()], object)}
    assert Request.of("f", inputs, "classify").method == "predict"


@pytest.mark.parametrize(
    "method, fn, inputs, message",
    [
        ("Classify", jnp.sin, None, "method must be one of"),
        ("classify", jnp.sin, [tf.TensorSpec([None, 2])], "one vector of serialized"),
        ("regress", jnp.sin, [tf.TensorSpec([1], tf.string)], "one vector of serialized"),
        ("regress", jnp.sin, None, r"gives float32 'outputs' \(None, 2\)"),
        ("regress", lambda x: x.sum(0)[:1], None, r"gives float32 'outputs' \(1,\)"),
        ("regress", lambda x: (x[:, 0], x[:, 1]), None, "needs one float32 output"),
        ("classify", lambda x: x[:, 0], None, r"'scores' \(None,\)"),
        ("classify", lambda x: {"classes": x.argsort()}, None, "int32 'classes'"),
        ("classify", lambda x: {"scores": x, "logits": x}, None, "'logits'"),
    ],
)
def test_what_tf_serving_would_refuse_is_not_saved(tmp_path, method, fn, inputs, message):
    with pytest.raises(ValueError, match=message):
        jax2tf.save(tmp_path / "m", jax2tf.Signature(fn, inputs, preprocess=parse, method=method))
