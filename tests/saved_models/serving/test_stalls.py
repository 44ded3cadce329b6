"""Clients that stall, and models that loop or fill the memory, leave the server answering."""

import contextlib
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import psutil
import pytest
import tensorflow as tf

import jax2tf
from jax2tf.saved_models.runtime import session
from tests.support.serving import (
    JAX2TF,
    failure,
    request,
    save_signatures,
    serving,
    serving_process,
    signature,
    spec,
    start_post,
    wait_for,
    write_config,
)

GET = b"GET /v1/models/m HTTP/1.1\r\nHost: a\r\n\r\n"


@pytest.fixture(scope="module")
def impatient(scales):
    with serving(scales, client_timeout_in_ms=500, rest_api_timeout_in_ms=0) as client:
        yield client


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    """A base path whose model counts to `n`."""
    count = lambda n: {"y": tf.while_loop(lambda i: i < n, lambda i: [i + 1], [0 * n])[0]}
    version = tmp_path_factory.mktemp("loop") / "1"
    return save_signatures(version, signature(count, n=spec([], "int64"))).parent


def until_closed(connection, trickle=b""):
    """All that the server sends, while it gets `trickle` ten times a second."""
    connection.settimeout(0.1)
    received, deadline = b"", time.monotonic() + 20
    with connection, contextlib.suppress(ConnectionError):
        while time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                if not (data := connection.recv(10000)):
                    return received
                received += data
            connection.sendall(trickle)
        raise AssertionError("the connection stayed open")
    return received


@pytest.mark.parametrize(
    ("start", "trickle"),
    [(b"", b""), (GET[:-2] + b"A: ", b"a"), (GET, b"\r\n"), (GET + b"GET /", b"a")],
)
def test_headers_that_never_end_close_the_connection(impatient, start, trickle):
    connection = socket.create_connection(("127.0.0.1", impatient.rest_api_port))
    connection.sendall(start)
    assert until_closed(connection, trickle).count(b"HTTP/1.1 200") == start.startswith(GET)


def test_a_body_that_never_ends_closes_the_connection(impatient):
    assert until_closed(start_post(impatient, 10)).startswith(b"HTTP/1.1 504")
    assert until_closed(start_post(impatient, 10**12), b" ").startswith(b"HTTP/1.1 413")


def test_a_connection_may_rest_between_requests(impatient):
    with impatient.connect() as connection:
        for pause in (0.7, 0):
            connection.request("POST", "/v1/models/m:predict", '{"inputs": [[1, 2]]}')
            assert json.load(connection.getresponse()) == {"outputs": [[3, 6]]}
            time.sleep(pause)


def test_a_grpc_connection_that_never_starts_is_closed(impatient):
    until_closed(socket.create_connection(("127.0.0.1", impatient.port)))


@contextlib.contextmanager
def calls_without_a_message(client, count):
    done = threading.Event()

    def nothing():
        done.wait()
        yield from ()

    start = client.channel.stream_unary("/tensorflow.serving.PredictionService/Predict").future
    try:
        yield [start(nothing()) for _ in range(count)]
    finally:
        done.set()


def test_grpc_calls_that_send_nothing_block_no_other_and_are_ended(scales, impatient):
    with serving(scales) as client, calls_without_a_message(client, 10) as calls:
        time.sleep(0.1)
        assert client.predict(x=[[1, 2]])["y"].tolist() == [[3, 6]]
        assert not any(call.done() for call in calls)
    with calls_without_a_message(impatient, 1) as (call,):
        assert call.exception(20).code().name == "CANCELLED"


def test_a_grpc_call_without_a_deadline_still_ends(loop):
    with serving(loop, grpc_timeout_in_ms=100) as client:
        assert failure(client.predict, n=np.int64(2**62), timeout=None)[0] == "DEADLINE_EXCEEDED"


def test_endless_requests_to_one_model_leave_the_others_answering(loop, scales, tmp_path):
    path = write_config(tmp_path / "c", ("loop", loop, ""), ("m", scales, ""))
    flags = {"max_queued_requests": 32, "rest_api_timeout_in_ms": 2000, "grpc_timeout_in_ms": 2000}
    with serving(model_config_file=path, **flags) as client, ThreadPoolExecutor(10) as pool:
        forever = request("loop", n=np.int64(2**62))
        calls = [client.prediction.Predict.future(forever) for _ in range(10)]
        calls += [pool.submit(client.post, {"inputs": 2**62}, "loop") for _ in range(10)]
        # A model gets half of the queue, and the rest are refused.
        wait_for(lambda: sum(call.done() for call in calls) >= 4)
        assert client.factor() == 3
        assert client.predict(x=[[1, 2]])["y"].tolist() == [[3, 6]]
        assert sum(call.done() for call in calls) == 4
        wait_for(lambda: all(call.done() for call in calls))


@pytest.fixture(scope="module")
def growing(tmp_path_factory):
    """A base path whose model gives far more than it takes."""

    def densify(shape):
        return {"y": tf.sparse.to_dense(tf.SparseTensor(np.zeros((0, 2)), tf.zeros(0), shape))}

    def repeat(x):
        return {"y": tf.strings.reduce_join(tf.tile(x, [1000]))}

    signatures = {
        "square": signature(lambda x: {"y": x * x[:, None]}, x=spec([None])),
        "densify": signature(densify, shape=spec([2], "int64")),
        "repeat": signature(repeat, x=spec([1], "string")),
    }
    return save_signatures(tmp_path_factory.mktemp("growing") / "1", signatures).parent


@pytest.mark.parametrize(
    ("name", "inputs"), [("square", [1] * 200), ("densify", [100_000, 0]), ("repeat", ["a" * 100])]
)
def test_outputs_that_are_too_large_to_encode_are_refused(growing, name, inputs):
    with serving(growing, max_request_bytes=10_000) as client:
        status, reply = client.post({"signature_name": name, "inputs": inputs})
        assert (status, "over the limit of 40000" in reply["error"]) == (413, True)


def test_a_request_for_which_there_is_no_memory_says_what_to_set(growing):
    with serving(growing) as client:
        # That is more than a process can address, so nothing is allocated.
        code, message = failure(client.predict, "m", "densify", shape=np.int64([2**28, 2**28]))
        assert (code, "--max_tensor_memory_in_mb" in message) == ("RESOURCE_EXHAUSTED", True)
        assert "RunOptions" not in message
        assert client.predict("m", "densify", shape=np.int64([1, 2]))["y"].tolist() == [[0, 0]]


def test_a_small_sparse_request_is_never_taken_for_a_quick_one(growing, monkeypatch):
    monkeypatch.setattr(session, "QUICK_SECONDS", 60)
    with contextlib.closing(session.SessionEngine(growing / "1")) as engine:
        engine("densify", {"shape": np.int64([1, 2])})
        assert not engine.is_quick("densify", {"shape": np.int64([30_000, 30_000])})


@pytest.mark.slow
def test_a_loop_within_xla_and_a_huge_tensor_stall_only_their_own_models(scales, tmp_path):
    def count(n):
        return jax.lax.while_loop(lambda x: x < n, lambda x: x + 1, np.float32(0))

    examples = [np.float32(3)]
    jax2tf.save(tmp_path / "loop", count, [spec([])], backend="xla", version=1, examples=examples)
    square = signature(lambda x: {"y": tf.reduce_sum(x * x[:, None])}, x=spec([None]))
    save_signatures(tmp_path / "square/1", square)
    models = [(name, tmp_path / name, "") for name in ("loop", "square")]
    flags = {"model_config_file": write_config(tmp_path / "c", ("m", scales, ""), *models)}
    flags |= {"max_tensor_memory_in_mb": 128, "tensorflow_inter_op_parallelism": 1}
    with (
        serving_process([*JAX2TF, "serve"], rest_api_timeout_in_ms=3000, **flags) as (
            client,
            process,
        ),
        ThreadPoolExecutor(10) as pool,
    ):
        # The product would take 576 MB.
        memory = psutil.Process(process.pid).memory_info
        before = memory().rss
        assert failure(client.predict, "square", x=[1] * 12_000)[0] == "RESOURCE_EXHAUSTED"
        assert memory().rss - before < 128e6
        assert client.predict("square", x=[1, 2])["y"] == 9

        # A float32 cannot count that far.
        endless = [pool.submit(client.post, {"inputs": 1e9}, "loop") for _ in range(10)]
        assert {future.result()[0] for future in endless} == {504}
        assert client.factor() == 3
        assert client.predict(x=[[1, 2]])["y"].tolist() == [[3, 6]]
