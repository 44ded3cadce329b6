"""Bad and excessive requests are refused with their cause, and the server keeps answering."""

import codecs
import gzip
import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tensorflow as tf
from prometheus_client.parser import text_string_to_metric_families

from jax2tf.saved_models.serving.options import ConfigError
from jax2tf.saved_models.serving.status import RequestError
from tests.support.serving import (
    GRPC_ONLY_DTYPES,
    JAX2TF,
    REST_DTYPES,
    failure,
    mutate,
    proto,
    request,
    serving,
    serving_process,
    start_post,
    wait_for,
)

LIMIT = 100_000
BODY = '{\n  "instances": [[1, 2]]\n}\n'
ANSWER = (200, {"predictions": [[2, 4]]})
FOREVER = {"signature_name": "spin", "inputs": 2**62}


@pytest.fixture(scope="module")
def client(zoo):
    with serving(zoo, max_request_bytes=LIMIT) as client:
        yield client
        assert client.post(BODY) == ANSWER


def samples(client, path="/monitoring/prometheus/metrics"):
    families = text_string_to_metric_families(client.http(path)[1].decode())
    return {
        (sample.name.removeprefix(":tensorflow:serving:"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (codecs.BOM_UTF8 + BODY.encode(), None),
        (BODY.replace("\n", "\r\n").replace(" ", "\t"), None),
        (gzip.compress(BODY.encode()), {"Content-Encoding": "gzip"}),
        ([BODY[:9].encode(), BODY[9:].encode()], None),
    ],
    ids=["bom", "crlf", "gzip", "chunked"],
)
def test_a_body_may_be_saved_and_sent_in_other_ways(client, body, headers):
    assert client.post(body, headers=headers) == ANSWER


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (BODY.encode("utf-16"), 400, "must be UTF-8"),
        (BODY + " " * LIMIT, 413, "--max_request_bytes"),
        ([b" " * LIMIT, BODY.encode()], 413, "--max_request_bytes"),
        ('{"inputs": [' + "[]," * 10_000 + "[]]}", 413, "12500 JSON values"),
        ('{"inputs": ' + "[" * 10_000, 400, "200 levels"),
        ('{"inputs": ' + "[" * 100 + "]" * 100 + "}", 400, "more than 32 dimensions"),
        ('{"inputs": [[1, 2]], "inputs": [[3, 4]]}', 400, "duplicate key"),
        ({"inputs": [[1, 2, 3]]}, 400, "shape (1, 3), but the model expects (None, 2)"),
        ({"inputs": [[1, 2], [3]]}, 400, "axis 1 has lists of 1 and of 2"),
        ({"inputs": [[1, "2"]]}, 400, "'2' where a value of type float32 belongs"),
        ({"inputs": [[1, 1e39]]}, 400, "out of range for float32"),
        ({"inputs": [[1, 10**400]]}, 400, "out of range for float32"),
        ({"signature_name": "uint8", "inputs": 256}, 400, "out of range for uint8"),
        ({"signature_name": "string", "inputs": {"b64": "/w=="}}, 400, "'_bytes'"),
        ({"signature_name": "string", "inputs": [{"x": 1}]}, 400, "type string belongs"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body_is_refused_with_its_cause(client, body, status, cause):
    got, reply = client.post(body)
    assert got == status
    assert cause in reply["error"]


@pytest.mark.parametrize(
    ("kinds", "status"),
    [
        ("InvalidArgument FailedPrecondition OutOfRange", 400),
        ("NotFound", 404),
        ("ResourceExhausted", 429),
        ("Internal Unknown", 500),
        ("Unimplemented", 501),
        ("Unavailable", 503),
        ("DeadlineExceeded", 504),
    ],
)
def test_a_models_error_gets_tf_servings_http_status(kinds, status):
    for kind in kinds.split():
        error = getattr(tf.errors, f"{kind}Error")(None, None, "the cause")
        assert RequestError.from_tf(error).http_status == status


def test_a_models_error_has_no_node_names(client):
    reply = client.post({"signature_name": "take", "inputs": [5]})
    assert reply == (400, {"error": "indices[0] = 5 is not in [0, 2)"})


@pytest.mark.parametrize(
    ("body", "status"),
    [(gzip.compress(b" " * 50 * LIMIT), 413), (BODY, 400)],
    ids=["bomb", "plain"],
)
def test_bad_gzip_is_refused(client, body, status):
    assert client.post(body, headers={"Content-Encoding": "gzip"})[0] == status


def test_a_small_request_may_not_stand_for_a_large_one(client):
    lists = '{"inputs": [' + "[]," * 5000 + "[]]}"
    status, reply = client.post(gzip.compress(lists.encode()), headers={"Content-Encoding": "gzip"})
    assert (status, "may unpack to only" in reply["error"]) == (413, True)
    code, message = failure(client.predict, "m", "uint8", x=proto("uint8", [LIMIT // 2]))
    assert (code, "may stand for" in message) == ("RESOURCE_EXHAUSTED", True)
    assert client.predict("m", "uint8", x=np.zeros(LIMIT // 2, np.uint8))["y"].size == LIMIT // 2


def test_an_oversized_body_is_refused_before_it_is_sent(client):
    with start_post(client, 10**12) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_endless_headers_are_cut_off(client):
    connection = socket.create_connection(("127.0.0.1", client.rest_api_port), 120)
    with connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /v1/models/m HTTP/1.1\r\nA: " + b"a" * 2**26)


def test_uploads_share_a_memory_budget(client):
    stalled = []
    # A request that is refused gives its share back, so this may take more than four.
    while client.post(BODY)[0] != 429:
        assert len(stalled) < 100
        stalled.append(start_post(client, LIMIT, b" " * (LIMIT - 1)))
    assert len(stalled) >= 4
    assert failure(client.predict, x=[[1, 2]] * 10)[0] == "RESOURCE_EXHAUSTED"
    assert client.states() == {1: "AVAILABLE"}
    for connection in stalled:
        connection.close()
    wait_for(lambda: client.post(BODY + " " * (LIMIT - len(BODY))) == ANSWER)


def test_a_flood_is_refused_and_what_is_queued_times_out(zoo):
    with serving(zoo, max_queued_requests=2, rest_api_timeout_in_ms=700) as client:
        with start_post(client, 10) as stalled, ThreadPoolExecutor(16) as pool:
            statuses = [status for status, _ in pool.map(client.post, [FOREVER] * 16)]
            assert stalled.recv(12) == b"HTTP/1.1 504"
        assert set(statuses) == {429, 504}
        assert client.predict(x=[[1, 2]])["y"].tolist() == [[2, 4]]


@pytest.mark.slow
@pytest.mark.parametrize("batching", [False, True])
def test_a_grpc_flood_is_not_held_in_memory(zoo, batching):
    message = request("m", "spin", n=np.int64(2**62))
    message.client_id = bytes(2 << 20)
    flags = {"model_base_path": zoo, "max_request_bytes": 3 << 20, "enable_batching": batching}
    with serving_process([*JAX2TF, "serve", "--model_name=m"], **flags) as (client, process):
        assert client.factor() == 2
        memory = psutil.Process(process.pid).memory_info
        before = peak = memory().rss
        calls = [client.prediction.Predict.future(message, 3) for _ in range(400)]
        while not all(call.done() for call in calls):
            peak = max(peak, memory().rss)
            time.sleep(0.02)
        assert {call.code().name for call in calls} == {"RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED"}
        # The messages add up to 800 MB.
        assert peak - before < 300e6
        wait_for(lambda: client.factor() == 2)


@pytest.mark.parametrize(
    ("name", "tensor", "code"),
    [
        ("float32", proto("float32", [2**40], float_val=[1]), "RESOURCE_EXHAUSTED"),
        ("float32", proto("float32", [2**62, 2**62, 4]), "RESOURCE_EXHAUSTED"),
        ("float32", proto("float32", [2**40, 0]), "RESOURCE_EXHAUSTED"),
        ("string", proto("string", [1000], string_val=[b"a" * 1000]), "RESOURCE_EXHAUSTED"),
        ("float32", np.zeros(LIMIT, np.float32), "RESOURCE_EXHAUSTED"),
        ("float32", proto("float32", [1] * 300), "INVALID_ARGUMENT"),
        ("float32", proto("float32", [1], float_val=[1, 2]), "INVALID_ARGUMENT"),
        ("float32", proto("float32", [2], double_val=[1, 2]), "INVALID_ARGUMENT"),
        ("uint8", proto("uint8", [1], int_val=[300]), "INVALID_ARGUMENT"),
        ("string", proto("string", [2], tensor_content=b"\xff"), "INVALID_ARGUMENT"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_claims_too_much_or_does_not_add_up_is_refused(client, name, tensor, code):
    assert failure(client.predict, "m", name, x=tensor)[0] == code


@pytest.mark.parametrize("name", ["..", "../{other}", "{path}", "m/../m", "m/1", "m\0"])
def test_a_model_name_is_never_a_path(client, scales, name):
    name = name.format(other=scales.name, path=scales)
    assert failure(client.predict, name, x=[[1, 2]])[0] == "NOT_FOUND"
    assert client.factor("".join(f"%{byte:02x}" for byte in name.encode())) == 404


def test_other_paths_are_not_found(client):
    assert client.http("/")[0] == 404


def test_fuzzed_json_gets_an_answer_or_a_4xx(client):
    rng = random.Random(0)
    leaves = [0, -1, 1.5, 2**64, 1e308, float("nan"), True, None, "", "é\ud800", {"b64": "aGk="}]

    def value(depth):
        kind = rng.randrange(5) if depth else 0
        if kind == 1:
            return {key: value(depth - 1) for key in rng.sample(["a", "b", "x", "b64"], 2)}
        if kind == 2:
            return [value(depth - 1)] * rng.randrange(3)
        return [value(depth - 1) for _ in range(rng.randrange(3))] if kind else rng.choice(leaves)

    names = [*REST_DTYPES, "", "pair", "bytes", "take", "rows", "total"]
    statuses = set()
    with client.connect() as connection:
        for attempt in range(1500):
            form = rng.choice(["instances", "inputs"])
            body = json.dumps({"signature_name": rng.choice(names), form: value(3)}).encode()
            body = mutate(body, rng) if attempt % 3 == 0 else body
            connection.request("POST", "/v1/models/m:predict", body)
            reply = connection.getresponse()
            assert reply.status in (200, 400), body
            assert ("error" in json.load(reply)) == (reply.status == 400)
            statuses.add(reply.status)
    assert statuses == {200, 400}


def test_fuzzed_protos_get_an_answer_or_a_refusal(client):
    rng = random.Random(0)
    send = client.channel.unary_unary("/tensorflow.serving.PredictionService/Predict").future
    seeds = [
        request("m", dtype, x=np.ones(shape, "S" if dtype == "string" else dtype))
        for dtype in REST_DTYPES + GRPC_ONLY_DTYPES
        for shape in [(), (2, 1)]
    ]
    codes = {
        send(mutate(rng.choice(seeds).SerializeToString(), rng), 120).code().name
        for _ in range(1000)
    }
    refusals = {"INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED"}
    assert {"OK", "INVALID_ARGUMENT"} <= codes <= {"OK", *refusals}


def test_metrics_count_predictions_under_tf_servings_names(scales):
    with serving(scales) as client:
        client.factor(), client.factor(), client.predict(x=[[1, 2]])
        client.post("{}"), client.factor("made-up")
        found = samples(client)
        page = client.http("/monitoring/prometheus/metrics")[1]
    assert b"# TYPE :tensorflow:serving:request_count counter\n" in page
    assert b"request_count_total" not in page  # The parser adds that ending.
    assert {key[1:]: n for key, n in found.items() if key[0] == "request_count_total"} == {
        ("m", "OK"): 3,
        ("m", "INVALID_ARGUMENT"): 1,
        ("", "NOT_FOUND"): 1,
    }
    assert found["request_latency_count", "predict", "REST", "m"] == 2
    assert found["request_latency_count", "Predict", "GRPC", "m"] == 1


def test_flags_move_the_metrics_and_pack_replies(scales, tmp_path):
    path = tmp_path / "monitoring.config"
    path.write_text('prometheus_config { enable: true, path: "/metrics" }')
    flags = {"monitoring_config_file": str(path), "enable_serialization_as_tensor_content": True}
    with serving(scales, **flags) as client:
        reply = client.prediction.Predict(request(x=[[1, 2]]))
        assert reply.outputs["y"].tensor_content == np.float32([3, 6]).tobytes()
        assert samples(client, "/metrics")["request_count_total", "m", "OK"] == 1


@pytest.mark.parametrize("flag", ["port", "rest_api_port"])
def test_a_port_in_use_is_named(client, scales, flag):
    port = getattr(client, flag)
    cause = f"--{flag}={port}: Address already in use"
    with pytest.raises(ConfigError, match=cause), serving(scales, **{flag: port}):
        pass
