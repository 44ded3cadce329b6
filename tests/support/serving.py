"""Plain TensorFlow models to serve, ways to start a server, and clients for both protocols."""

import contextlib
import functools
import http.client
import json
import shutil
import socket
import subprocess
import sys
import time

import grpc
import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow_serving.apis import (
    model_service_pb2_grpc,
    predict_pb2,
    prediction_log_pb2,
    prediction_service_pb2_grpc,
)

from jax2tf.saved_models.serving.options import ANY_PORT, ServerOptions
from jax2tf.saved_models.serving.server import Server

JAX2TF = [sys.executable, "-m", "jax2tf"]
REST_DTYPES = ["float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint32", "uint64"]
REST_DTYPES += ["bool", "string"]
GRPC_ONLY_DTYPES = ["float16", "bfloat16", "uint16", "complex64", "complex128"]


def spec(shape, dtype="float32"):
    return tf.TensorSpec(shape, dtype)


def signature(fn, **specs):
    function = tf.function(lambda **inputs: fn(**inputs), autograph=False)
    return function.get_concrete_function(
        **{name: tf.TensorSpec.from_spec(spec, name) for name, spec in specs.items()}
    )


def save_signatures(path, signatures, **trackables):
    module = tf.Module()
    for name, value in trackables.items():
        setattr(module, name, value)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(path), signatures, options)
    return path


def save_scale(path, factor):
    """y = factor * x, for x of shape (batch, 2)."""
    weight = tf.Variable(float(factor))
    scale = signature(lambda x: {"y": weight * x}, x=spec([None, 2]))
    return save_signatures(path, scale, weight=weight)


def save_zoo(path):
    """One model with a signature for each case that the tests need."""
    weight = tf.Variable(2.0)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2]), 0)

    def spin(n):
        # Each step takes little time and no memory.
        return {"y": tf.while_loop(lambda i: i < n, lambda i: [i + 1], [tf.zeros_like(n)])[0]}

    signatures = {
        "serving_default": signature(lambda x: {"y": weight * x}, x=spec([None, 2])),
        "pair": signature(
            lambda a, b: {"sum": a + tf.reduce_sum(b, 1), "twice": weight * b},
            a=spec([None]),
            b=spec([None, 2]),
        ),
        "scalar": signature(lambda x: {"y": weight * x}, x=spec([])),
        "total": signature(lambda x: {"y": tf.reduce_sum(x)}, x=spec([None])),
        "uneven": signature(lambda x: {"a": x, "b": tf.tile(x, [2])}, x=spec([None])),
        "bytes": signature(lambda x: {"y_bytes": x}, x=spec([None], "string")),
        "to_half": signature(lambda x: {"y": tf.cast(x, "float16")}, x=spec([None])),
        "take": signature(lambda x: {"y": tf.gather([10, 20], x)}, x=spec([None], "int32")),
        "lookup": signature(lambda x: {"y": table.lookup(x)}, x=spec([None], "string")),
        "spin": signature(spin, n=spec([], "int64")),
        "rows": signature(
            lambda x: {"y": weight * x, "batch": tf.fill(tf.shape(x)[:1], tf.shape(x)[0])},
            x=spec([None, None]),
        ),
    }
    for dtype in REST_DTYPES + GRPC_ONLY_DTYPES:
        signatures[dtype] = signature(lambda x: {"y": x}, x=spec(None, dtype))
    signatures["cast"] = signature(lambda x: {"y": tf.cast(x, "float32")}, x=spec([], "string"))
    signatures["optional"] = signatures["pair"]
    save_signatures(path, signatures, weight=weight, table=table)
    with edited_graph(path) as graph:
        graph.signature_def["optional"].defaults["a"].CopyFrom(tf.make_tensor_proto([100.0]))
    return path


def save_scorer(path):
    """Signatures on tf.train.Examples with a float `x`, an integer `n` and a string `tag`."""
    features = {
        "x": tf.io.FixedLenFeature([], tf.float32),
        "n": tf.io.FixedLenFeature([], tf.int64, 0),
        "tag": tf.io.FixedLenFeature([], tf.string, "a"),
    }

    def on_examples(fn):
        def run(inputs):
            parsed = tf.io.parse_example(inputs, features)
            x = parsed["x"] + tf.cast(parsed["n"], tf.float32)
            return fn(x, tf.stack([x, -x], 1), tf.stack([parsed["tag"], parsed["tag"] + "!"], 1))

        return signature(run, inputs=spec([None], "string"))

    signatures = {
        "serving_default": on_examples(lambda x, s, c: {"scores": s, "classes": c}),
        "scores": on_examples(lambda x, s, c: {"scores": s}),
        "classes": on_examples(lambda x, s, c: {"classes": c}),
        "twice": on_examples(lambda x, s, c: {"outputs": 2 * x}),
        "column": on_examples(lambda x, s, c: {"outputs": s[:, :1]}),
        "wide": on_examples(lambda x, s, c: {"outputs": s}),
        "flat": on_examples(lambda x, s, c: {"scores": x}),
        "double": on_examples(lambda x, s, c: {"outputs": tf.cast(x, tf.float64)}),
        "floats": signature(lambda inputs: {"outputs": inputs}, inputs=spec([None])),
    }
    with edited_graph(save_signatures(path, signatures)) as graph:
        graph.signature_def["serving_default"].method_name = "tensorflow/serving/classify"
        graph.signature_def["twice"].method_name = "tensorflow/serving/regress"
        graph.signature_def["floats"].method_name = "other"
    return path


@contextlib.contextmanager
def edited_graph(path):
    model = SavedModel.FromString((path / "saved_model.pb").read_bytes())
    yield model.meta_graphs[0]
    (path / "saved_model.pb").write_bytes(model.SerializeToString())


def write_warmup(path, records):
    """Writes a warm-up file of PredictRequests, or of bytes as they are."""
    (path / "assets.extra").mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(path / "assets.extra/tf_serving_warmup_requests")) as writer:
        for record in records:
            if not isinstance(record, bytes):
                log = prediction_log_pb2.PredictionLog(predict_log={"request": record})
                record = log.SerializeToString()
            writer.write(record)


def publish(source, base, version):
    """Copies a model into a base path, where it appears whole."""
    shutil.copytree(source, base / "incoming").rename(base / str(version))
    return base / str(version)


def model_list(*models):
    """A text ModelServerConfig. Each model is its name, its base path and any more text."""
    entries = [
        f'config {{ name: "{name}" base_path: "{base}" model_platform: "tensorflow" {rest} }}'
        for name, base, rest in models
    ]
    return f"model_config_list {{ {' '.join(entries)} }}"


def write_config(path, *models):
    scratch = path.with_suffix(".new")
    scratch.write_text(model_list(*models))
    return str(scratch.rename(path))


def only(*versions, **labels):
    text = " ".join(f'version_labels {{ key: "{key}" value: {v} }}' for key, v in labels.items())
    return f"{text} model_version_policy {{ specific {{ versions: {list(versions)} }} }}"


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def proto(dtype, shape, **values):
    dims = [{"size": size} for size in shape]
    enum = tf.as_dtype(dtype).as_datatype_enum
    return TensorProto(dtype=enum, tensor_shape={"dim": dims}, **values)


def mutate(data, rng):
    """`data` with a few bytes changed, dropped or repeated."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        piece = data[start : start + rng.randint(1, 4)]
        other = bytes([rng.choice([rng.randrange(256), *b'{}[]"\\,:-9'])])
        data[start : start + len(piece)] = rng.choice([b"", piece * 8, other + piece[1:]])
    return bytes(data)


def request(name="m", signature="", version=None, label=None, outputs=(), **inputs):
    """A PredictRequest. Inputs are TensorProtos, arrays, or lists of float32."""
    message = predict_pb2.PredictRequest(
        model_spec={"name": name, "signature_name": signature}, output_filter=outputs
    )
    if version is not None:
        message.model_spec.version.value = version
    if label is not None:
        message.model_spec.version_label = label
    for key, value in inputs.items():
        if isinstance(value, list):
            value = np.float32(value)
        proto = value if hasattr(value, "tensor_shape") else tf.make_tensor_proto(value)
        message.inputs[key].CopyFrom(proto)
    return message


class Client:
    """Talks to a server on this machine."""

    def __init__(self, port, rest_api_port):
        self.port, self.rest_api_port = port, rest_api_port

    @functools.cached_property
    def channel(self):
        return grpc.insecure_channel(f"127.0.0.1:{self.port}", [("grpc.enable_http_proxy", 0)])

    @property
    def prediction(self):
        return prediction_service_pb2_grpc.PredictionServiceStub(self.channel)

    @property
    def model(self):
        return model_service_pb2_grpc.ModelServiceStub(self.channel)

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.rest_api_port, 120))

    def http(self, path, body=None, headers=None):
        """The status and the text of the reply. A body makes it a POST."""
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            reply = connection.getresponse()
            return reply.status, reply.read()

    def post(self, body, model="m", headers=None):
        body = json.dumps(body) if isinstance(body, dict) else body
        status, text = self.http(f"/v1/models/{model}:predict", body, headers)
        return status, json.loads(text)

    def factor(self, model="m"):
        """Which `save_scale` model answers, or else the HTTP status."""
        status, reply = self.post({"instances": [[1, 1]]}, model)
        return reply["predictions"][0][0] if status == 200 else status

    def states(self, model="m"):
        listed = json.loads(self.http(f"/v1/models/{model}")[1]).get("model_version_status", [])
        return {int(entry["version"]): entry["state"] for entry in listed}

    def predict(self, *args, timeout=120, **kwargs):
        reply = self.prediction.Predict(request(*args, **kwargs), timeout)
        return {name: tf.make_ndarray(proto) for name, proto in reply.outputs.items()}


def start_post(client, length, sent=b"", model="m", expect=False):
    """A connection whose request has yet to send some of its body."""
    connection = socket.create_connection(("127.0.0.1", client.rest_api_port), 120)
    head = [f"POST /v1/models/{model}:predict HTTP/1.1", "Host: a", f"Content-Length: {length}"]
    head += ["Expect: 100-continue"] * expect
    connection.sendall("\r\n".join([*head, "", ""]).encode() + sent)
    return connection


def failure(call, *args, **kwargs):
    """The name of the status code with which a gRPC call fails, and the message."""
    try:
        call(*args, **kwargs)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    raise AssertionError("the call succeeded")


@contextlib.contextmanager
def serving(base=None, **settings):
    """Our server, in this process."""
    usual = {"model_name": "m", "port": ANY_PORT, "rest_api_port": ANY_PORT}
    usual |= {"model_base_path": str(base or ""), "file_system_poll_wait_seconds": 0.02}
    with Server(ServerOptions(**usual | settings)) as server:
        yield Client(server.port, server.rest_api_port)


@contextlib.contextmanager
def serving_process(command, **flags):
    """A server that takes TF Serving's flags, in a process of its own."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = {"port": a.getsockname()[1], "rest_api_port": b.getsockname()[1]}
    arguments = [f"--{name}={value}" for name, value in (flags | ports).items()]
    with subprocess.Popen([*command, *arguments]) as process:
        try:
            wait_for(lambda: process.poll() is not None or all(map(listens, ports.values())))
            yield Client(**ports), process
        finally:
            process.kill()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
