"""TF Serving's protocol, as plain curl and the official gRPC stubs see it.

Everything here is what TF Serving's source says that it does. With `tensorflow_model_server` on
PATH, the suite also runs against that.
"""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest, ModelVersionStatus
from tensorflow_serving.apis.predict_pb2 import PredictRequest

from tests.support.serving import (
    GRPC_ONLY_DTYPES,
    REST_DTYPES,
    failure,
    proto,
    request,
    save_signatures,
    serving,
    serving_process,
    signature,
    spec,
)

REAL_SERVER = shutil.which("tensorflow_model_server")
ISOLATED = "JAX2TF_IN_OWN_NETWORK"


@pytest.fixture(scope="module", params=["jax2tf", "real"] if os.getenv(ISOLATED) else ["jax2tf"])
def client(request, zoo, scales, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "models.config"
    config.write_text(f"""
        model_config_list {{
          config {{ name: "m" base_path: "{zoo}" model_platform: "tensorflow" }}
          config {{
            name: "scale" base_path: "{scales}" model_platform: "tensorflow"
            model_version_policy {{ specific {{ versions: 1 versions: 2 }} }}
            version_labels {{ key: "stable" value: 1 }}
          }}
        }}""")
    flags = {"model_config_file": str(config), "allow_version_labels_for_unavailable_models": True}
    if request.param == "real":
        with serving_process([REAL_SERVER], **flags) as (client, _):
            yield client
    else:
        with serving(**flags) as client:
            yield client


@pytest.mark.skipif(not REAL_SERVER, reason="tensorflow_model_server is not on PATH")
def test_tf_serving_passes_this_suite():
    # It listens on every interface, so it gets a network of its own that has only loopback.
    isolate = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "sh"]
    suite = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "[real"]
    subprocess.run([*isolate, *suite], env=os.environ | {ISOLATED: "1"}, check=True)


def curl(client, path, body=None, parse=json.loads):
    command = ["curl", "-sS", "--noproxy", "*", "-w", "\n%{http_code} %{content_type}"]
    if body is not None:
        command += ["--data-binary", body if isinstance(body, str) else json.dumps(body)]
    url = f"http://127.0.0.1:{client.rest_api_port}/v1/{path}"
    output = subprocess.run([*command, url], capture_output=True, check=True).stdout.decode()
    text, _, trailer = output.rpartition("\n")
    status, content_type = trailer.split()
    assert content_type == "application/json"
    return int(status), parse(text)


def post(client, signature, **body):
    return curl(client, "models/m:predict", {"signature_name": signature, **body})


def extremes(dtype):
    if dtype in ("bool", "string"):
        return {"bool": [True, False], "string": ["", 'é "\\\n']}[dtype]
    if "int" in dtype:
        return [int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)]
    return [1.5 - 2j, 0] if "complex" in dtype else [1.5, -0.25]


@pytest.mark.parametrize(
    ("signature", "form", "sent", "expected"),
    [
        ("", "instances", [[1, 2], [3, 4.5]], [[2, 4], [6, 9]]),
        ("serving_default", "instances", [{"x": [1, 2]}], [[2, 4]]),
        (
            "pair",
            "instances",
            [{"a": 1, "b": [2, 3]}, {"b": [5, 6], "a": 4}],
            [{"sum": 6, "twice": [4, 6]}, {"sum": 15, "twice": [10, 12]}],
        ),
        ("", "inputs", [[1, 2]], [[2, 4]]),
        ("", "inputs", {"x": [[1, 2]], "ignored": "extra"}, [[2, 4]]),
        ("pair", "inputs", {"a": [1], "b": [[2, 3]]}, {"sum": [6], "twice": [[4, 6]]}),
        ("scalar", "inputs", 4, 8),
        ("total", "inputs", [1, 2], 3),
        ("uneven", "inputs", [1], {"a": [1], "b": [1, 1]}),
        ("lookup", "instances", ["b", "z", "a"], [2, 0, 1]),
        ("string", "instances", [{"b64": "aGk="}, "ho"], ["hi", "ho"]),
        ("string", "inputs", {"b64": "aGk"}, "hi"),
        ("bytes", "instances", [{"b64": "/wA="}, "hi"], [{"b64": "/wA="}, {"b64": "aGk="}]),
        *((dtype, "instances", extremes(dtype), extremes(dtype)) for dtype in REST_DTYPES),
    ],
)
def test_rest_predicts(client, signature, form, sent, expected):
    key = {"instances": "predictions", "inputs": "outputs"}[form]
    assert post(client, signature, **{form: sent}) == (200, {key: expected})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rest_carries_nan_and_infinity_as_bare_tokens(client, dtype):
    body = f'{{"signature_name": "{dtype}", "inputs": [[NaN, Infinity], [-Infinity, 0.1]]}}'
    reply = curl(client, "models/m:predict", body, parse=lambda text: "".join(text.split()))
    assert reply == (200, '{"outputs":[[NaN,Infinity],[-Infinity,0.1]]}')


def test_rest_writes_floats_short_but_exact(client):
    assert post(client, "float32", inputs=[0.1, 1e-7]) == (200, {"outputs": [0.1, 1e-7]})
    values = np.random.default_rng(0).normal(size=200).astype(np.float32)
    _, reply = post(client, "float32", inputs=values.tolist())
    np.testing.assert_array_equal(np.float32(reply["outputs"]), values)


@pytest.mark.parametrize(
    ("signature", "body", "status"),
    [
        ("", {}, 400),
        ("", {"instances": [[1, 2]], "inputs": [[1, 2]]}, 400),
        (7, {"instances": [[1, 2]]}, 400),
        ("unknown", {"instances": [[1, 2]]}, 400),
        ("", {"instances": []}, 400),
        ("", {"instances": 1}, 400),
        ("", {"instances": [[1, 2], [3]]}, 400),
        ("", {"instances": [[1, 2], {"x": [1, 2]}]}, 400),
        ("", {"instances": [{"x": [1, 2]}, [1, 2]]}, 400),
        ("", {"instances": [{"x": [1, 2], "extra": 1}]}, 400),
        ("", {"inputs": {"other": [[1, 2]]}}, 400),
        ("pair", {"instances": [{"a": 1}]}, 400),
        ("pair", {"instances": [[1, 2]]}, 400),
        ("pair", {"inputs": [[1, 2]]}, 400),
        ("pair", {"inputs": {"a": [1]}}, 400),
        ("total", {"instances": [1, 2]}, 400),
        ("uneven", {"instances": [1]}, 400),
        ("take", {"instances": [5]}, 400),
        ("to_half", {"instances": [1]}, 400),
        ("int32", {"instances": [1.0]}, 400),
        ("int32", {"instances": [2**31]}, 400),
        ("int32", {"instances": [True]}, 400),
        ("uint64", {"instances": [-1]}, 400),
        ("bool", {"instances": [1]}, 400),
        ("float32", {"instances": ["1"]}, 400),
        ("float32", {"instances": [None]}, 400),
        ("float32", {"instances": [1, [2]]}, 400),
        ("float32", {"instances": [{"b64": "aGk="}]}, 400),
        ("string", {"instances": [1]}, 400),
        ("string", {"instances": [{"b64": "a*b"}]}, 400),
        ("cast", {"inputs": "1"}, 501),
        *((dtype, {"inputs": [1]}, 501) for dtype in GRPC_ONLY_DTYPES),
    ],
)
def test_rest_refuses(client, signature, body, status):
    got, reply = post(client, signature, **body)
    assert (got, list(reply)) == (status, ["error"])


@pytest.mark.parametrize("body", ["", "[1]", '{"instances": [[1, 2]]', "{'instances': [[1, 2]]}"])
def test_rest_refuses_what_is_no_json_object(client, body):
    assert curl(client, "models/m:predict", body)[0] == 400


@pytest.mark.parametrize(
    ("path", "factor"), [("", 2), ("/versions/1", 1), ("/versions/02", 2), ("/labels/stable", 1)]
)
def test_rest_picks_the_version(client, path, factor):
    reply = curl(client, f"models/scale{path}:predict", {"inputs": [[1, 1]]})
    assert reply == (200, {"outputs": [[factor, factor]]})


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("models/no:predict", {"inputs": 1}, 404, "Servable not found for request: Latest(no)"),
        ("models/scale/versions/3:predict", {"inputs": 1}, 404, "Specific(scale, 3)"),
        ("models/scale/labels/no:predict", {"inputs": 1}, 400, "label"),
        ("models/no/metadata", None, 404, "Servable not found"),
        ("models/no", None, 404, "Could not find any versions of model no"),
        ("models/scale/versions/3", None, 404, "Could not find version 3"),
        ("models/m:predict", None, 400, "Malformed request"),
        ("models/m", {"inputs": 1}, 400, "Malformed request"),
        ("models/m:other", {"inputs": 1}, 400, "Malformed request"),
        ("models/m/versions/x", None, 400, "Malformed request"),
        ("other", None, 400, "Malformed request"),
    ],
)
def test_rest_refuses_paths(client, path, body, status, message):
    got, reply = curl(client, path, body)
    assert got == status
    assert message in reply["error"]


def test_rest_status(client):
    healthy = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    one, two = {"version": "1", **healthy}, {"version": "2", **healthy}
    assert curl(client, "models/scale") == (200, {"model_version_status": [two, one]})
    assert curl(client, "models/scale/versions/1") == (200, {"model_version_status": [one]})
    assert curl(client, "models/scale/labels/stable") == (200, {"model_version_status": [two, one]})


@pytest.mark.parametrize(("path", "version"), [("", "2"), ("/labels/stable", "1")])
def test_rest_metadata(client, path, version):
    status, reply = curl(client, f"models/scale{path}/metadata")
    assert status == 200
    assert reply["model_spec"] == {"name": "scale", "signature_name": "", "version": version}
    assert list(reply["metadata"]["signature_def"]) == ["signature_def"]
    signature = reply["metadata"]["signature_def"]["signature_def"]["serving_default"]
    assert signature["method_name"] == "tensorflow/serving/predict"
    dims = [{"size": "-1", "name": ""}, {"size": "2", "name": ""}]
    assert signature["inputs"]["x"] == {
        "name": "serving_default_x:0",
        "dtype": "DT_FLOAT",
        "tensor_shape": {"dim": dims, "unknown_rank": False},
    }


@pytest.mark.parametrize("dtype", REST_DTYPES + GRPC_ONLY_DTYPES)
@pytest.mark.parametrize("encoding", ["typed", "content", "scalar"])
def test_grpc_carries_every_dtype_and_replies_in_typed_fields(client, dtype, encoding):
    values = tf.constant(extremes(dtype), dtype)
    values = values[1] if encoding == "scalar" else values
    sent = TensorProto.FromString(tf.io.serialize_tensor(values).numpy())
    if encoding != "content":
        sent = tf.make_tensor_proto(values.numpy(), dtype)
    reply = client.prediction.Predict(request("m", dtype, x=sent), 120).outputs["y"]
    assert not reply.tensor_content
    got = tf.io.parse_tensor(reply.SerializeToString(), dtype)
    assert got.shape == values.shape
    np.testing.assert_array_equal(got.numpy(), values.numpy())


@pytest.mark.parametrize(("values", "expected"), [([1, 2], [1, 2, 2, 2]), ([], [0, 0, 0, 0])])
def test_grpc_fills_a_short_list(client, values, expected):
    reply = client.predict("m", "float32", x=proto("float32", [4], float_val=values))
    assert reply["y"].tolist() == expected


def test_grpc_takes_a_missing_input_from_the_signatures_defaults(client):
    assert client.predict("m", "optional", b=[[2, 3]])["sum"] == 105
    assert client.predict("m", "optional", a=[1], b=[[2, 3]])["sum"] == 6


def test_grpc_takes_more_than_its_default_of_4_mb(client):
    assert client.predict("m", "total", x=np.ones(2**21, np.float32))["y"] == 2**21


@pytest.mark.parametrize(
    ("which", "version"), [({}, 2), ({"version": 1}, 1), ({"label": "stable"}, 1)]
)
def test_grpc_says_which_version_answered(client, which, version):
    reply = client.prediction.Predict(request("scale", x=[[1, 1]], **which), 120)
    assert reply.outputs["y"].float_val == [version, version]
    spec = reply.model_spec
    assert (spec.name, spec.signature_name) == ("scale", "serving_default")
    assert spec.version.value == version


@pytest.mark.parametrize(("asked", "got"), [([], ["sum", "twice"]), (["twice"], ["twice"])])
def test_grpc_output_filter(client, asked, got):
    assert sorted(client.predict("m", "pair", outputs=asked, a=[1], b=[[2, 3]])) == got


@pytest.mark.parametrize(
    ("message", "code"),
    [
        (PredictRequest(), "INVALID_ARGUMENT"),
        (request("no", x=[[1, 1]]), "NOT_FOUND"),
        (request("scale", version=3, x=[[1, 1]]), "NOT_FOUND"),
        (request("scale", label="no", x=[[1, 1]]), "INVALID_ARGUMENT"),
        (request("m", "no", x=[[1, 1]]), "FAILED_PRECONDITION"),
        (request(outputs=["no"], x=[[1, 1]]), "INVALID_ARGUMENT"),
        (request(outputs=["y", "y"], x=[[1, 1]]), "INVALID_ARGUMENT"),
        (request(x=[[1, 1]], extra=[1]), "INVALID_ARGUMENT"),
        (request(other=[[1, 1]]), "INVALID_ARGUMENT"),
        (request("m", "pair", a=[1]), "INVALID_ARGUMENT"),
        (request(x=np.ones((1, 2), np.int32)), "INVALID_ARGUMENT"),
        (request(x=proto("float32", [1, 2], tensor_content=b"1234")), "INVALID_ARGUMENT"),
        (request(x=proto("float32", [-1, 2])), "INVALID_ARGUMENT"),
        (request("m", "take", x=np.int32([5])), "INVALID_ARGUMENT"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_grpc_refuses(client, message, code):
    assert failure(client.prediction.Predict, message, 120)[0] == code


def test_grpc_cuts_long_messages(client):
    code, message = failure(client.predict, "n" * 5000, x=[[1, 1]])
    assert code == "NOT_FOUND"
    assert 1000 < len(message) <= 1024 + len("...TRUNCATED")


def test_grpc_deadline_ends_the_call(client):
    code, _ = failure(client.predict, "m", "spin", n=np.int64(2**62), timeout=0.2)
    assert code == "DEADLINE_EXCEEDED"
    assert client.predict("m", "spin", n=np.int64(3))["y"] == 3


def test_grpc_metadata(client):
    ask = client.prediction.GetModelMetadata
    message = GetModelMetadataRequest(model_spec={"name": "scale"})
    assert failure(ask, message)[0] == "INVALID_ARGUMENT"
    message.metadata_field.append("signature_def")
    reply, signatures = ask(message), SignatureDefMap()
    assert (reply.model_spec.name, reply.model_spec.version.value) == ("scale", 2)
    assert reply.metadata["signature_def"].Unpack(signatures)
    x = signatures.signature_def["serving_default"].inputs["x"]
    assert tf.TensorSpec(x.tensor_shape, x.dtype) == tf.TensorSpec([None, 2], tf.float32)
    message.metadata_field.append("other")
    assert failure(ask, message)[0] == "INVALID_ARGUMENT"


def test_grpc_status(client):
    def ask(**spec):
        reply = client.model.GetModelStatus(GetModelStatusRequest(model_spec=spec or None))
        return {entry.version: entry.state for entry in reply.model_version_status}

    assert ask(name="scale") == dict.fromkeys([1, 2], ModelVersionStatus.AVAILABLE)
    assert ask(name="scale", version={"value": 1}) == {1: ModelVersionStatus.AVAILABLE}
    assert failure(ask, name="scale", version={"value": 3})[0] == "NOT_FOUND"
    assert failure(ask, name="no")[0] == "NOT_FOUND"
    assert failure(ask)[0] == "INVALID_ARGUMENT"


def test_a_request_that_is_refused_for_its_outputs_changes_no_state(tmp_path):
    calls = tf.Variable(0)
    outputs = {
        "scalar": lambda x, count: {"y": x, "calls": count},
        "uneven": lambda x, count: {"y": tf.tile(x, [2]), "calls": tf.fill(tf.shape(x), count)},
        "half": lambda x, count: {"y": tf.cast(x + tf.cast(count, x.dtype), tf.float16)},
        "binary": lambda x, count: {"y": tf.as_string([count]) + b"\xff"},
    }
    signatures = {}
    for name, fn in outputs.items():
        signatures[name] = signature(lambda x, fn=fn: fn(x, calls.assign_add(1)), x=spec([None]))
        signatures[f"dry_run/{name}"] = signature(lambda x, fn=fn: fn(x, calls + 1), x=spec([None]))
    save_signatures(tmp_path / "1", signatures, calls=calls)
    with serving(tmp_path) as client:
        for name in outputs:
            assert client.post({"signature_name": name, "instances": [1.0]})[0] == 400
        assert (
            client.post({"signature_name": "scalar", "inputs": [1.0]})[1]["outputs"]["calls"] == 1
        )
