"""Requests share batches, and each gets the answer that it would get alone."""

import contextlib
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from jax2tf.saved_models.runtime.batching import Batching
from jax2tf.saved_models.runtime.session import SessionEngine
from jax2tf.saved_models.store.metadata import METADATA_FILE
from tests.support.serving import (
    failure,
    publish,
    request,
    save_signatures,
    serving,
    signature,
    spec,
    write_warmup,
)

# A batch leaves only when it is full, which makes its size certain.
FULL_BATCHES = """
    max_batch_size { value: 4 } batch_timeout_micros { value: 100000000 }
    num_batch_threads { value: 1 }
"""


def batching(base, folder, text, **flags):
    (folder / "batching.config").write_text(text)
    path = str(folder / "batching.config")
    return serving(base, enable_batching=True, batching_parameters_file=path, **flags)


def together(client, signature_name, requests):
    bodies = [{"signature_name": signature_name, "inputs": inputs} for inputs in requests]
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(client.post, bodies))


@pytest.fixture(scope="module")
def client(zoo, tmp_path_factory):
    with batching(zoo, tmp_path_factory.mktemp("config"), FULL_BATCHES) as client:
        yield client


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """A base path whose model tells the size of the batch that it ran in."""
    answer = signature(
        lambda x: {"y": 2 * x, "batch": tf.fill(tf.shape(x)[:1], tf.shape(x)[0])},
        x=spec([None, None]),
    )
    return save_signatures(tmp_path_factory.mktemp("rows") / "1", answer).parent


def test_rest_and_grpc_share_a_batch(client):
    with ThreadPoolExecutor(1) as pool:
        by_grpc = pool.submit(client.predict, "m", "rows", x=[[5], [6]])
        replies = together(client, "rows", [[[1]], [[2]]])
    assert replies == [(200, {"outputs": {"batch": [4], "y": [[y]]}}) for y in (2, 4)]
    assert by_grpc.result()["y"].tolist() == [[10], [12]]


def test_each_length_fills_a_batch_of_its_own(client):
    requests = [[[index] * (1 + index % 3)] for index in range(12)]
    replies = together(client, "rows", requests)
    assert replies == [
        (200, {"outputs": {"batch": [4], "y": [[2 * x for x in row]]}}) for (row,) in requests
    ]


def test_more_lengths_than_queues_are_all_answered(rows, tmp_path):
    requests = [[[1] * length] for length in range(1, 49)]
    with batching(rows, tmp_path, "batch_timeout_micros { value: 500000 }") as client:
        replies = together(client, "", requests)
    assert [reply["outputs"]["y"] for _, reply in replies] == [[[2] * len(x)] for (x,) in requests]


def test_a_request_that_ran_out_of_time_does_not_fail_its_batch(rows, tmp_path):
    with batching(rows, tmp_path, "batch_timeout_micros { value: 1000000 }") as client:
        patient = client.prediction.Predict.future(request(x=[[1]]), 120)
        time.sleep(0.3)  # A batch is cancelled along with the last request that joined it.
        assert failure(client.predict, x=[[3]], timeout=0.2)[0] == "DEADLINE_EXCEEDED"
        assert patient.result().outputs["y"].float_val == [2]


def test_a_full_queue_answers_503(tmp_path):
    settings = "max_batch_size { value: 1 } max_enqueued_batches { value: 1 }"
    (tmp_path / "b").write_text(settings + " num_batch_threads { value: 1 }")
    spin = lambda n: tf.while_loop(lambda i: i[0] < n[0], lambda i: [i + 1], [0 * n])[0]
    save_signatures(tmp_path / "1", signature(lambda n: {"y": spin(n)}, n=spec([None], "int64")))
    flags = {"enable_batching": True, "batching_parameters_file": str(tmp_path / "b")}
    with serving(tmp_path, rest_api_timeout_in_ms=1000, **flags) as client:
        assert client.predict(n=np.int64([1]))["y"] == 1  # The first run takes longer.
        assert {status for status, _ in together(client, "", [[2**62]] * 8)} == {503, 504}
        assert together(client, "", [[3]]) == [(200, {"outputs": [3]})]


def test_a_batch_reads_the_models_tables(client):
    replies = together(client, "lookup", [["a", "z"], ["b", "b"]])
    assert replies == [(200, {"outputs": [1, 0]}), (200, {"outputs": [2, 2]})]


def test_a_row_that_fails_a_check_does_not_fail_its_neighbours(tmp_path):
    fn = lambda x: 2 * eqx.error_if(x, x > 100, "too large")
    jax2tf.save(tmp_path / "base", fn, [spec([None])], version=1, backend="tf")
    with batching(tmp_path / "base", tmp_path, FULL_BATCHES, enable_model_warmup=False) as client:
        good, bad = together(client, "", [[1, 2], [3, 777]])
    assert good == (200, {"outputs": [2, 4]})
    assert (bad[0], "too large" in bad[1]["error"]) == (400, True)


def test_a_request_whose_batch_failed_gets_only_the_time_that_is_left(rows):
    def fail(arrays, timeout):
        time.sleep(0.05)
        raise tf.errors.InvalidArgumentError(None, None, "a neighbour's row")

    with contextlib.closing(SessionEngine(rows / "1", batching=Batching())) as engine:
        runner = engine.signatures["serving_default"].batched
        runner._batched, runner._alone = fail, lambda arrays, timeout: timeout
        assert runner([np.ones((1, 1))], 10) < 9.96
        assert 0 < runner([np.ones((1, 1))], 0.01) < 0.01


def test_a_bad_request_does_not_fail_its_neighbours(client):
    good, bad = together(client, "take", [[0, 1], [1, 777]])
    assert good == (200, {"outputs": [10, 20]})
    assert bad[0] == 400
    assert "777" in bad[1]["error"]


@pytest.mark.parametrize(
    ("name", "inputs", "outputs"), [("scalar", 2, 4), ("total", [1, 2], 3), ("take", [], [])]
)
def test_what_has_no_rows_runs_alone(client, name, inputs, outputs):
    assert together(client, name, [inputs]) == [(200, {"outputs": outputs})]


def test_a_saved_function_is_batched_only_if_its_rows_are_independent(tmp_path):
    calls = tf.Variable(0.0)
    signatures = {
        "double": lambda x: 2 * x,
        "centre": lambda x: x - x.mean(),
        "count": jax2tf.Signature(lambda x: x, postprocess=lambda y: y + calls.assign_add(1.0)),
    }
    jax2tf.save(tmp_path / "base", signatures, [spec([None])], version=1)
    text = "max_batch_size { value: 8 } allowed_batch_sizes: 8"
    with batching(tmp_path / "base", tmp_path, text) as client:
        assert together(client, "double", [[1, 3]]) == [(200, {"outputs": [2, 6]})]
        assert together(client, "double", [[1] * 9])[0][0] == 400
        # Padding would change the mean.
        assert together(client, "centre", [[1, 3]]) == [(200, {"outputs": [-1, 1]})]
        # Warm-up has left the state alone.
        assert [client.predict("m", "count", x=[0])["output_0"] for _ in range(2)] == [1, 2]


PADDED = "max_batch_size { value: 8 } allowed_batch_sizes: 8"


def test_batching_keeps_clients_apart(tmp_path):
    fn = lambda group, value: jax.ops.segment_sum(value, group, 100)[group]
    example = np.int32([3, 5, 9]), np.float32([1, 2, 3])
    inputs = [spec([None], "int32"), spec([None])]
    jax2tf.save(tmp_path / "base", fn, inputs, version=1, examples=[example])
    with batching(tmp_path / "base", tmp_path, "batch_timeout_micros { value: 300000 }") as client:
        replies = together(client, "", [{"group": [1], "value": [v]} for v in (1, 5000)])
    assert replies == [(200, {"outputs": [v]}) for v in (1, 5000)]


@pytest.mark.parametrize("copied", ["without metadata", "with older metadata", "saved again"])
def test_the_graph_alone_says_that_rows_mix(tmp_path, copied):
    source = jax2tf.save(tmp_path / "source", lambda x: x / x.sum(), [spec([None])]).path
    version = tmp_path / "base" / "1"
    if copied == "saved again":
        model = tf.saved_model.load(source)
        tf.saved_model.save(model, version, model.signatures)
    else:
        if copied == "with older metadata":
            jax2tf.save(version, lambda x: -x, [spec([None])])
        without = shutil.ignore_patterns("assets.extra")
        shutil.copytree(source, version, ignore=without, dirs_exist_ok=True)
    with batching(version.parent, tmp_path, PADDED) as client:
        assert together(client, "", [[1], [3]]) == [(200, {"outputs": [1]})] * 2


@pytest.mark.parametrize(
    ("trusted", "recorded", "status"),
    [
        (False, {}, 200),
        (True, {}, 400),
        (True, {"stateful": True}, 200),
        (True, {"rows_independent": False}, 200),
    ],
)
def test_a_model_of_format_1_is_batched_only_on_request(tmp_path, trusted, recorded, status):
    model = publish(Path(__file__).parents[1] / "stored/format_1/tf", tmp_path / "base", 1)
    metadata = json.loads((model / METADATA_FILE).read_text())
    metadata["signatures"]["serving_default"] |= recorded
    (model / METADATA_FILE).write_text(json.dumps(metadata))
    (tmp_path / "b").write_text(PADDED)
    flags = {"enable_batching": True, "batching_parameters_file": str(tmp_path / "b")}
    with serving(tmp_path / "base", batch_without_proof=trusted, **flags) as client:
        assert together(client, "", [[[1, 1]]]) == [(200, {"outputs": [[4, 6]]})]
        assert together(client, "", [[[1, 1]] * 9])[0][0] == status  # more than a batch holds


def test_a_request_over_the_largest_batch_is_refused(client):
    status, reply = client.post({"instances": [[1, 2]] * 5})
    assert (status, reply["error"]) == (400, "the request has 5 rows, but max_batch_size is 4.")


def test_requests_of_different_lengths_are_not_padded(rows, tmp_path):
    text = "batch_timeout_micros { value: 50000 } pad_variable_length_inputs: true"
    requests = [np.arange(1, 2 + index % 3)[None] for index in range(12)]
    with batching(rows, tmp_path, text) as client:
        replies = together(client, "", [x.tolist() for x in requests])
    assert [reply["outputs"]["y"] for _, reply in replies] == [(2 * x).tolist() for x in requests]


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("max_batch_size { value: 8 } allowed_batch_sizes: [2, 8]", [8, 8, 8]),
        (
            "enable_large_batch_splitting { value: true } max_execution_batch_size { value: 2 }",
            [2, 2, 1],
        ),
    ],
)
def test_batches_are_padded_and_split_as_asked(rows, tmp_path, text, sizes):
    with batching(rows, tmp_path, text) as client:
        outputs = client.predict(x=[[1], [2], [3]])
    assert (outputs["y"].tolist(), outputs["batch"].tolist()) == ([[2], [4], [6]], sizes)


@pytest.mark.parametrize("has_file", [False, True])
def test_a_version_may_bring_its_own_parameters(rows, tmp_path, has_file):
    version = publish(rows / "1", tmp_path, 1)
    if has_file:
        text = "max_batch_size { value: 8 } allowed_batch_sizes: 8"
        (version / "batching_params.pbtxt").write_text(text)
    # The file for all models then gives only the number of threads.
    text = "max_batch_size { value: 4 } allowed_batch_sizes: 4"
    with batching(tmp_path, tmp_path, text, enable_per_model_batching_parameters=True) as client:
        assert client.predict(x=[[1]])["batch"] == (8 if has_file else 1)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (request(x=[[1]] * 9), "9 rows, but max_batch_size is 8"),
        (request("m", "scalar", x=np.float32(1)), "one first size"),
        (request("m", "total", x=[1]), "one first size"),
    ],
    ids=["large", "scalar", "total"],
)
def test_a_warm_up_request_that_tf_serving_cannot_batch_fails_the_load(tmp_path, record, cause):
    shapes = {"serving_default": [None, 1], "scalar": [], "total": [None]}
    name = record.model_spec.signature_name or "serving_default"
    answer = signature(
        lambda x: {"y": tf.reduce_sum(x) if name == "total" else x}, x=spec(shapes[name])
    )
    write_warmup(save_signatures(tmp_path / "1", {name: answer}), [record])
    with pytest.raises(jax2tf.ModelError, match=cause), batching(tmp_path, tmp_path, PADDED):
        pass


@pytest.mark.parametrize(("buckets", "rows"), [([2, 4], 9), (None, 1001)])
def test_save_writes_no_warm_up_request_above_the_largest_batch(tmp_path, buckets, rows):
    example = np.ones(rows, np.float32)
    options = {"examples": [example], "batch_buckets": buckets, "version": 1}
    jax2tf.save(tmp_path, lambda x: 2 * x, [spec([None])], **options)
    flags = {"enable_batching": True, "enable_per_model_batching_parameters": bool(buckets)}
    with serving(tmp_path, **flags) as client:
        assert client.post({"inputs": [1]}) == (200, {"outputs": [2]})
