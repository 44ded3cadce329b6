"""Ragged and sparse inputs and outputs: whole in Python, and as components for a server."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from jax2tf.saved_models.capture.traced_signature import TracedSignature
from jax2tf.saved_models.runtime.timing import time_model
from jax2tf.saved_models.store.records import WARMUP_FILE
from jax2tf.saved_models.verify import examples
from jax2tf.saved_models.verify.replay import verify
from tests.support.serving import failure, serving

RAGGED, SPARSE = tf.RaggedTensorSpec([None, None]), tf.SparseTensorSpec([None, 3])
ROWS = {"rows_values": [1, 2, 3, 4], "rows_row_splits": [0, 3, 4]}
ENTRIES = {"bag_indices": [[0, 1], [1, 2]], "bag_values": [1, 2], "bag_dense_shape": [2, 3]}


def dense(x):
    return x.to_tensor() if isinstance(x, tf.RaggedTensor) else tf.sparse.to_dense(x)


def positive(y):
    return tf.ragged.boolean_mask(y, y > 0)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    signatures = {
        "serving_default": jax2tf.Signature(
            lambda x: x * 2,
            [RAGGED],
            preprocess=lambda rows: rows.to_tensor(),
            postprocess=positive,
            examples=[(tf.ragged.constant([[1.0, 2.0, 3.0], [4.0]]),)],
        ),
        "sparse": jax2tf.Signature(
            lambda x: x * np.float32([1, 10, 100]),
            [SPARSE],
            preprocess=lambda bag: tf.sparse.to_dense(bag),
            postprocess=lambda y: {"scaled": tf.sparse.from_dense(y), "total": tf.reduce_sum(y, 1)},
        ),
    }
    return jax2tf.save(tmp_path_factory.mktemp("composites"), signatures, version=1)


@pytest.fixture(scope="module")
def client(report):
    flags = {"enable_batching": True, "enable_per_model_batching_parameters": True}
    with serving(report.path.parent, **flags) as client:
        yield client


def test_python_takes_and_returns_whole_tensors(report):
    model = tf.saved_model.load(report.path)
    for rows in [[1.0, 2.0, 3.0], [4.0]], [[], [5.0], []]:
        want = [[2 * x for x in row] for row in rows]
        assert model(tf.ragged.constant(rows)).to_list() == want
    scaled = model.sparse(tf.sparse.from_dense([[0.0, 1, 0], [0, 0, 2]]))["scaled"]
    assert tf.sparse.to_dense(scaled).numpy().tolist() == [[0, 10, 0], [0, 0, 200]]


def test_the_model_is_verified_warmed_up_and_never_batched(report):
    assert verify(report.path).examples == 4 and not report.warnings
    assert (report.path / WARMUP_FILE).exists()
    assert all("ragged or sparse" in s.why_not_batched for s in report.signatures.values())
    assert "rows_row_splits: int64[None]" in str(report)


def test_a_benchmark_says_that_it_cannot_set_their_batch_size(report):
    with pytest.raises(jax2tf.ShapeError, match="Leave --batch_size out"):
        list(time_model(report.path, "serving_default", [3], 0))


def test_a_server_takes_and_returns_components(client, report):
    want = {"output_0_values": [2, 4, 6, 8], "output_0_row_splits": [0, 3, 4]}
    assert client.post({"inputs": ROWS}) == (200, {"outputs": want})
    assert client.post(report.request.body())[0] == 200
    want = {"scaled_indices": [[0, 1], [1, 2]], "scaled_values": [10, 200]}
    want |= {"scaled_dense_shape": [2, 3], "total": [10, 200]}
    assert client.post({"signature_name": "sparse", "inputs": ENTRIES}) == (200, {"outputs": want})

    reply = client.predict(rows_values=[1, 2], rows_row_splits=np.int64([0, 0, 2]))
    assert reply["output_0_row_splits"].tolist() == [0, 0, 2]
    nothing = {"bag_indices": np.zeros((0, 2), np.int64), "bag_values": []}
    reply = client.predict(signature="sparse", **nothing, bag_dense_shape=np.int64([2, 3]))
    assert reply["total"].tolist() == [0, 0]
    nothing = {"bag_indices": [], "bag_values": [], "bag_dense_shape": [2, 3]}
    status, reply = client.post({"signature_name": "sparse", "inputs": nothing})
    assert (status, reply["outputs"]["total"]) == (200, [0, 0])


@pytest.mark.parametrize(
    "name, value, message",
    [
        *(
            ("rows_row_splits", splits, "must start at 0, never fall, and end at")
            for splits in ([], [1, 4], [0, 5], [0, 3], [0, 5, 4], [0, -1, 4])
        ),
        ("bag_indices", [[0, 1], [1, 3]], "outside of the shape"),
        ("bag_indices", [[-1, 1], [1, 2]], "outside of the shape"),
        ("bag_indices", [[0, 1]], "one row for each value"),
        ("bag_dense_shape", [2, 4], "but the model expects (None, 3)"),
    ],
)
def test_malformed_components_are_refused(client, name, value, message):
    signature, given = ("", ROWS) if name in ROWS else ("sparse", ENTRIES)
    inputs = {
        key: x if "values" in key else np.int64(x) for key, x in (given | {name: value}).items()
    }
    code, text = failure(client.predict, signature=signature, **inputs)
    assert code == "INVALID_ARGUMENT" and name in text and message in text


@pytest.mark.parametrize(
    "spec",
    [
        tf.RaggedTensorSpec([2, None, None], tf.int32, row_splits_dtype=tf.int32),
        tf.RaggedTensorSpec([None, 2, None]),
        tf.RaggedTensorSpec([None, None, 3], ragged_rank=1),
        tf.SparseTensorSpec([None]),
        tf.SparseTensorSpec([None, None, 10**6], tf.int64),
    ],
    ids=str,
)
def test_made_up_inputs_fit_their_spec_and_each_other(spec):
    def preprocess(a, b):
        assert a.shape.as_list() == spec.shape.as_list()
        return (a * b).to_tensor() if isinstance(a, tf.RaggedTensor) else tf.sparse.add(a, b).values

    function = TracedSignature("f", jax2tf.Signature(jnp.abs, [spec] * 2, preprocess=preprocess))
    requests = examples.requests(function)
    assert len(examples.stand_ins(function, requests)) == 2
    assert all(examples.is_accepted(function, request) for request in requests)


def test_a_fixed_row_length_is_enforced():
    spec = tf.RaggedTensorSpec([None, 2, None])
    signature = jax2tf.Signature(jnp.abs, [spec], preprocess=dense, examples=[[[[1], [2, 3]]]])
    function = TracedSignature("f", signature)
    (request,) = examples.requests(function)
    assert request["x_row_splits_1"].tolist() == [0, 1, 3]
    request["x_row_splits_0"] = np.int64([0, 1, 2])
    with pytest.raises(tf.errors.InvalidArgumentError, match="each row the length 2"):
        function.operands(list(map(tf.constant, request.values())))


def test_values_without_padding_beside_a_dense_input(tmp_path):
    def totals(values, row_ids, scale):
        return jax.ops.segment_sum(values, row_ids, scale.shape[0]) * scale

    def preprocess(batch):
        return batch["rows"].values, batch["rows"].value_rowids(), batch["scale"]

    inputs = [{"rows": RAGGED, "scale": tf.TensorSpec([None])}]
    model = tf.saved_model.load(jax2tf.save(tmp_path, totals, inputs, preprocess=preprocess).path)
    batch = {"rows": tf.ragged.constant([[1.0, 2.0], [], [4.0]]), "scale": tf.constant([1.0, 2, 3])}
    assert model(batch).numpy().tolist() == [3, 0, 12]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"preprocess": None}, "Make it dense in preprocess"),
        ({"inputs": [tf.SparseTensorSpec(None)]}, "needs a shape"),
        ({"independent_rows": True}, "no rows to join"),
        ({"batch_buckets": [2]}, r"no rows to join\. Leave batch_buckets out\.$"),
        ({"examples": [tf.ragged.constant([[[1.0]]])]}, "but inputs has RaggedTensorSpec"),
        ({"examples": [([1.0, 2.0],)]}, "does not fit RaggedTensorSpec"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    with pytest.raises((jax2tf.Error, ValueError), match=message):
        jax2tf.save(tmp_path / "m", jnp.abs, **{"inputs": [RAGGED], "preprocess": dense} | options)
