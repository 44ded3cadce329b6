"""How clients reach the server: TLS, a Unix socket, CORS, health checks and reflection."""

import json
import os
import shutil
import subprocess
import tempfile

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from jax2tf.saved_models.serving.options import ConfigError
from tests.support.serving import Client, failure, serving

NO_PROXY = [("grpc.enable_http_proxy", 0)]
SERVICES = {"tensorflow.serving.PredictionService", "tensorflow.serving.ModelService"}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """A folder with a key and a self-signed certificate for each party."""
    folder = tmp_path_factory.mktemp("keys")
    for name in ("server", "client", "stranger"):
        command = ["openssl", "req", "-x509", "-nodes", "-subj", f"/CN={name}", "-days", "2"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
        command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", f"{name}.key"]
        subprocess.run(
            [*command, "-out", f"{name}.pem"], cwd=folder, check=True, capture_output=True
        )
    return folder


def ssl_config(keys, folder, rest="", **files):
    files = {"server_key": "server.key", "server_cert": "server.pem"} | files
    lines = [f"{field}: {json.dumps((keys / name).read_text())}" for field, name in files.items()]
    (folder / "ssl.config").write_text("\n".join([*lines, rest]))
    return str(folder / "ssl.config")


def over(channel):
    client = Client(0, 0)
    client.channel = channel
    return client


def with_tls(port, keys, name=None):
    own = [(keys / f"{name}.{kind}").read_bytes() for kind in ("key", "pem") if name]
    credentials = grpc.ssl_channel_credentials((keys / "server.pem").read_bytes(), *own)
    return over(grpc.secure_channel(f"127.0.0.1:{port}", credentials, NO_PROXY))


def test_tls_leaves_no_plain_grpc_and_warns_about_rest(scales, keys, tmp_path, caplog):
    with serving(scales, ssl_config_file=ssl_config(keys, tmp_path)) as plain:
        assert with_tls(plain.port, keys).predict(x=[[1, 2]])["y"].tolist() == [[3, 6]]
        assert failure(plain.predict, x=[[1, 2]])[0] == "UNAVAILABLE"
    assert "REST has no TLS" in caplog.text


def test_client_verify_admits_only_what_the_custom_ca_signed(scales, keys, tmp_path):
    path = ssl_config(keys, tmp_path, "client_verify: true", custom_ca="client.pem")
    with serving(scales, ssl_config_file=path) as plain:
        assert with_tls(plain.port, keys, "client").predict(x=[[1, 2]])["y"].tolist() == [[3, 6]]
        for name in (None, "stranger"):
            assert failure(with_tls(plain.port, keys, name).predict, x=[[1, 2]])[0] == "UNAVAILABLE"


@pytest.mark.parametrize(
    ("rest", "files", "cause"),
    [
        ("client_verify: true", {}, "custom_ca must be"),
        ("", {"server_key": "stranger.key"}, "a key and its certificate"),
        ('custom_ca: "-----BEGIN secret', {}, "see line 3"),
    ],
)
def test_a_bad_ssl_config_stops_the_server(scales, keys, tmp_path, rest, files, cause):
    path = ssl_config(keys, tmp_path, rest, **files)
    with pytest.raises(ConfigError, match=cause) as caught, serving(scales, ssl_config_file=path):
        pass
    assert "BEGIN" not in str(caught.value)


def test_a_unix_socket_and_channel_arguments(scales):
    flags = {"port": 0, "rest_api_port": 0}
    flags["grpc_channel_arguments"] = "grpc.max_receive_message_length=200,grpc.other=text"
    # The path of a socket has at most 107 bytes.
    with tempfile.TemporaryDirectory() as folder:
        with serving(scales, grpc_socket_path=f"{folder}/a b?", **flags):
            client = over(grpc.insecure_channel(f"unix:{folder}/a%20b%3F"))
            assert os.listdir(folder) == ["a b?"]
            assert client.predict(x=[[1, 2]])["y"].tolist() == [[3, 6]]
            assert failure(client.predict, x=[[1, 2]] * 50)[0] == "RESOURCE_EXHAUSTED"
        missing = serving(scales, grpc_socket_path=f"{folder}/no/socket", **flags)
        with pytest.raises(ConfigError, match="--grpc_socket_path"), missing:
            pass
    with (
        pytest.raises(ConfigError, match="NAME=VALUE"),
        serving(scales, grpc_channel_arguments="a"),
    ):
        pass


@pytest.mark.parametrize("is_on", [False, True])
def test_cors_and_health_checks_need_their_flags(scales, is_on):
    flags = {"rest_api_enable_cors_support": is_on, "enable_grpc_healthcheck_service": is_on}
    with serving(scales, **flags) as client, client.connect() as connection:
        origin = {"Origin": "https://example.com"}
        for method, headers, status in [
            ("OPTIONS", origin, 200),
            ("OPTIONS", {}, 400),
            ("GET", {}, 200),
        ]:
            connection.request(method, "/v1/models/m", headers=headers)
            reply = connection.getresponse()
            reply.read()
            assert reply.status == status
            assert reply.getheader("Access-Control-Allow-Origin") == ("*" if is_on else None)

        def check(service):
            message = health_pb2.HealthCheckRequest(service=service)
            return health_pb2_grpc.HealthStub(client.channel).Check(message).status

        assert failure(check, "other")[0] == ("NOT_FOUND" if is_on else "UNIMPLEMENTED")
        if is_on:
            states = set(map(check, ["", "PredictionService", *SERVICES]))
            assert states == {health_pb2.HealthCheckResponse.SERVING}
        listed = set(ProtoReflectionDescriptorDatabase(client.channel).get_services())
        assert listed >= SERVICES
        assert ("grpc.health.v1.Health" in listed) == is_on


@pytest.mark.slow
def test_grpcurl_makes_every_call_by_reflection_over_tls(scorer, keys, tmp_path):
    if not shutil.which("grpcurl"):
        assert not os.getenv("JAX2TF_REQUIRE_GRPCURL"), "grpcurl is not on PATH"
        pytest.skip("grpcurl is not on PATH")
    flags = {"enable_grpc_healthcheck_service": True, "allow_reload_config_requests": True}
    path = ssl_config(keys, tmp_path, "client_verify: true", custom_ca="client.pem")

    def call(method, **message):
        command = ["grpcurl", "-cacert=server.pem", "-cert=client.pem", "-key=client.key"]
        command += ["-d", json.dumps(message), f"127.0.0.1:{server.port}", method]
        environment = os.environ | {"no_proxy": "*"}
        return json.loads(subprocess.check_output(command, cwd=keys, env=environment, timeout=120))

    def spec(name="", model="m"):
        return {"name": model, "signature_name": name}

    predictions, models = (f"{name}/" for name in sorted(SERVICES, reverse=True))
    example = {"features": {"feature": {"x": {"float_list": {"value": [2]}}}}}
    rows = {"example_list": {"examples": [example]}}
    with serving(scorer, ssl_config_file=path, **flags) as server:
        tensor = {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": 1}]}, "float_val": [5]}
        reply = call(predictions + "Predict", model_spec=spec("floats"), inputs={"inputs": tensor})
        assert reply["outputs"]["outputs"]["float_val"] == [5]
        reply = call(predictions + "Classify", model_spec=spec(), input=rows)
        assert reply["result"]["classifications"][0]["classes"][1] == {"label": "a!", "score": -2}
        reply = call(predictions + "Regress", model_spec=spec("twice"), input=rows)
        assert reply["result"] == {"regressions": [{"value": 4}]}
        task = {"model_spec": spec("twice"), "method_name": "tensorflow/serving/regress"}
        reply = call(predictions + "MultiInference", tasks=[task], input=rows)
        assert reply["results"][0]["regression_result"] == {"regressions": [{"value": 4}]}
        fields = ["signature_def"]
        reply = call(predictions + "GetModelMetadata", model_spec=spec(), metadata_field=fields)
        assert "twice" in reply["metadata"]["signature_def"]["signature_def"]
        other = {"name": "other", "base_path": str(scorer), "model_platform": "tensorflow"}
        config = {"model_config_list": {"config": [other]}}
        assert call(models + "HandleReloadConfigRequest", config=config) == {"status": {}}
        (status,) = call(models + "GetModelStatus", model_spec=spec(model="other")).values()
        assert status[0]["state"] == "AVAILABLE"
        assert call("grpc.health.v1.Health/Check") == {"status": "SERVING"}
