"""Classify, Regress and MultiInference, and signatures with composite tensors."""

import json
import math

import pytest
import tensorflow as tf
from tensorflow_serving.apis.classification_pb2 import ClassificationRequest
from tensorflow_serving.apis.inference_pb2 import MultiInferenceRequest
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog
from tensorflow_serving.apis.regression_pb2 import RegressionRequest

import jax2tf
from jax2tf import ModelError
from tests.saved_models.serving.test_protocol import curl
from tests.support.serving import (
    edited_graph,
    failure,
    publish,
    save_signatures,
    serving,
    signature,
    spec,
    write_warmup,
)

CLASSIFY, REGRESS = "tensorflow/serving/classify", "tensorflow/serving/regress"


@pytest.fixture(scope="module")
def client(scorer):
    with serving(scorer, max_request_bytes=1_000_000) as client:
        yield client


def example(x):
    return {"features": {"feature": {"x": {"float_list": {"value": [x]}}}}}


def rows(*values):
    return {"example_list": {"examples": list(map(example, values))}}


def ask(kind, name, examples):
    return kind(model_spec={"name": "m", "signature_name": name}, input=examples)


def multi(*tasks):
    listed = [
        {"model_spec": {"name": model, "signature_name": name}, "method_name": method}
        for model, name, method in tasks
    ]
    return MultiInferenceRequest(tasks=listed, input=rows(1, 2))


def classes(result):
    return [[(c.label, c.score) for c in row.classes] for row in result.classifications]


def values(result):
    return [regression.value for regression in result.regressions]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("", [("a", 3), ("a!", -3)]),
        ("scores", [("", 3), ("", -3)]),
        ("classes", [("a", 0), ("a!", 0)]),
    ],
)
def test_classify(client, name, expected):
    reply = client.prediction.Classify(ask(ClassificationRequest, name, rows(3, 3)))
    assert classes(reply.result) == [expected] * 2
    spec = reply.model_spec
    assert (spec.name, spec.version.value) == ("m", 1)
    assert spec.signature_name == (name or "serving_default")
    body = {"signature_name": name, "examples": [{"x": 3.0}]}
    assert curl(client, "models/m:classify", body) == (
        200,
        {"results": [list(map(list, expected))]},
    )


@pytest.mark.parametrize(("name", "expected"), [("twice", [2, 5]), ("column", [1, 2.5])])
def test_regress(client, name, expected):
    reply = client.prediction.Regress(ask(RegressionRequest, name, rows(1, 2.5)))
    assert values(reply.result) == expected
    body = {"signature_name": name, "examples": [{"x": 1.0}, {"x": [2.5]}]}
    assert curl(client, "models/m/versions/1:regress", body) == (200, {"results": expected})


def test_an_example_takes_what_it_lacks_from_the_context(client):
    shared = {"example_list_with_context": {"context": example(7), "examples": [{}, example(1)]}}
    reply = client.prediction.Regress(ask(RegressionRequest, "twice", shared))
    assert values(reply.result) == [14, 2]
    body = {
        "context": {"x": 0.5, "tag": "é"},
        "examples": [{"n": 2}, {"n": True, "tag": {"b64": "aGk="}, "unused": []}],
    }
    expected = [[["é", 2.5], ["é!", -2.5]], [["hi", 1.5], ["hi!", -1.5]]]
    assert curl(client, "models/m:classify", body) == (200, {"results": expected})


def test_json_scores_are_short_and_may_be_infinite(client):
    body = {"signature_name": "scores", "examples": [{"x": 0.1}, {"x": math.inf}]}
    expected = [[["", 0.1], ["", -0.1]], [["", math.inf], ["", -math.inf]]]
    assert curl(client, "models/m:classify", body) == (200, {"results": expected})


def test_a_context_counts_once_for_each_example(client):
    body = {"context": {"x": 1.0, "tag": "a" * 5000}, "examples": [{}] * 5000}
    assert client.http("/v1/models/m:classify", json.dumps(body))[0] == 413


@pytest.mark.parametrize(
    ("call", "body", "cause"),
    [
        ("classify", {"examples": []}, "at least one"),
        ("classify", {"examples": [1]}, "object of features"),
        ("classify", {"context": None}, "object of features"),
        ("classify", {"examples": [{"x": [1, 2.0]}]}, "only floats"),
        ("classify", {"examples": [{"x": None}]}, "only floats"),
        ("classify", {"examples": [{"x": [[1.0]]}]}, "only floats"),
        ("classify", {"examples": [{"x": 1}]}, "types don't match"),
        ("classify", {"examples": [{"n": 2**63}]}, "out of range"),
        ("classify", {"examples": [{"x": 1.0, "tag": {"b64": "/w=="}}]}, "not UTF-8"),
        ("classify", {"signature_name": "none"}, "not found"),
        ("classify", {"signature_name": "twice"}, "its outputs are"),
        ("classify", {"signature_name": "flat"}, "not (1, classes)"),
        ("regress", {}, "its outputs are"),
        ("regress", {"signature_name": "wide"}, "shape (1, 2)"),
        ("regress", {"signature_name": "double"}, "is float64"),
        ("regress", {"signature_name": "floats"}, "of strings"),
    ],
)
def test_rest_refuses(client, call, body, cause):
    status, text = client.http(
        f"/v1/models/m:{call}", json.dumps({"examples": [{"x": 1.0}]} | body)
    )
    assert status == 400
    assert cause in json.loads(text)["error"]


def test_multi_inference(client):
    reply = client.prediction.MultiInference(multi(("m", "twice", REGRESS), ("m", "", CLASSIFY)))
    first, second = reply.results
    assert values(first.regression_result) == [2, 4]
    assert classes(second.classification_result) == [[("a", x), ("a!", -x)] for x in (1, 2)]
    assert [r.model_spec.signature_name for r in reply.results] == ["twice", "serving_default"]


@pytest.mark.parametrize(
    ("call", "message", "code"),
    [
        ("Classify", ClassificationRequest(), "INVALID_ARGUMENT"),
        ("Classify", ask(ClassificationRequest, "", rows()), "INVALID_ARGUMENT"),
        ("Regress", ask(RegressionRequest, "none", rows(1)), "INVALID_ARGUMENT"),
        ("MultiInference", multi(), "INVALID_ARGUMENT"),
        ("MultiInference", multi(("no", "", CLASSIFY)), "NOT_FOUND"),
        ("MultiInference", multi(("m", "", CLASSIFY), ("n", "twice", REGRESS)), "INVALID_ARGUMENT"),
        ("MultiInference", multi(*[("m", "twice", REGRESS)] * 2), "INVALID_ARGUMENT"),
        ("MultiInference", multi(("m", "", "tensorflow/serving/predict")), "UNIMPLEMENTED"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_grpc_refuses(client, call, message, code):
    assert failure(getattr(client.prediction, call), message)[0] == code


def test_method_names_count_only_with_their_flag(client, scorer):
    assert client.predict("m", "floats", inputs=[1])["outputs"] == 1
    with serving(scorer, enable_signature_method_name_check=True) as strict:
        regress = strict.prediction.Regress
        assert values(regress(ask(RegressionRequest, "twice", rows(1))).result) == [2]
        assert failure(regress, ask(RegressionRequest, "column", rows(1)))[0] == "INVALID_ARGUMENT"
        assert failure(strict.predict, "m", "floats", inputs=[1])[0] == "INTERNAL"


def test_warm_up_replays_each_kind(scorer, tmp_path):
    def records(last):
        logs = [
            PredictionLog(classify_log={"request": ask(ClassificationRequest, "", rows(1))}),
            PredictionLog(regress_log={"request": ask(RegressionRequest, "twice", rows(1))}),
            PredictionLog(multi_inference_log={"request": multi(("m", last, REGRESS))}),
        ]
        return [log.SerializeToString() for log in logs]

    write_warmup(publish(scorer / "1", tmp_path, 1), records("wide"))
    with pytest.raises(ModelError, match=r"record 3 .* shape \(2, 2\)"), serving(tmp_path):
        pass
    write_warmup(tmp_path / "1", records("column"))
    with serving(tmp_path) as client:
        assert client.states() == {1: "AVAILABLE"}


def test_composite_tensors_load_and_are_listed_but_cannot_be_sent(tmp_path):
    ragged = lambda x: {"dense": 2 * x, "ragged": tf.RaggedTensor.from_row_lengths(x, [1, 1])}
    both = dict.fromkeys(["serving_default", "sparse_in"], signature(ragged, x=spec([None])))
    with edited_graph(save_signatures(tmp_path / "1", both)) as graph:
        x = graph.signature_def["sparse_in"].inputs["x"]
        x.coo_sparse.values_tensor_name = x.name
    with serving(tmp_path) as client:
        assert b"composite_tensor" in client.http("/v1/models/m/metadata")[1]
        assert client.predict(outputs=["dense"], x=[1, 2])["dense"].tolist() == [2, 4]
        assert client.post({"inputs": [1, 2]})[0] == 400
        for name, outputs in [("", []), ("sparse_in", ["dense"])]:
            code, message = failure(client.predict, "m", name, outputs=outputs, x=[1, 2])
            assert (code, "dense components" in message) == ("INVALID_ARGUMENT", True)


def test_what_save_writes_for_examples_and_ragged_tensors_is_served(tmp_path):
    parse = lambda records: tf.io.parse_example(
        records, {"x": tf.io.FixedLenFeature([], tf.float32)}
    )
    signatures = {
        "serving_default": jax2tf.Signature(
            lambda row: row["x"][:, None] + 1, preprocess=parse, method="classify"
        ),
        "twice": jax2tf.Signature(lambda row: 2 * row["x"], preprocess=parse, method="regress"),
        "ragged": jax2tf.Signature(
            lambda x: 2 * x,
            [tf.RaggedTensorSpec([None, None], tf.float32)],
            preprocess=lambda rows: rows.to_tensor(),
            postprocess=lambda y: {"kept": tf.ragged.boolean_mask(y, y > 0)},
        ),
    }
    jax2tf.save(tmp_path, signatures, version=1)
    with serving(tmp_path, enable_signature_method_name_check=True) as client:
        message = multi(("m", "twice", REGRESS), ("m", "", CLASSIFY))
        first, second = client.prediction.MultiInference(message).results
        assert values(first.regression_result) == [2, 4]
        assert classes(second.classification_result) == [[("", 2)], [("", 3)]]
        inputs = {"rows_values": [1, 2, 3], "rows_row_splits": [0, 2, 3]}
        outputs = {"kept_values": [2, 4, 6], "kept_row_splits": [0, 2, 3]}
        reply = client.post({"signature_name": "ragged", "inputs": inputs})
        assert reply == (200, {"outputs": outputs})
