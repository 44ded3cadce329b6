"""The shell commands that serve a model and query it."""

import base64
import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf
from google.protobuf import message, unknown_fields

from jax2tf._base.types import NamedArrays

from .folder import DEFAULT_SIGNATURE, is_version

XLA_FLAG = "--xla_cpu_compilation_enabled=true"
BATCHING_FLAGS = ["--enable_batching=true", "--enable_per_model_batching_parameters=true"]

_GRPC_PORT, _REST_PORT = 8500, 8501
# TF Serving's releases, by the TensorFlow that each was built on. Its nightly follows TensorFlow's.
_IMAGE_TAGS = {(2, 19): "2.19.1", (2, 20): "2.20.0", (2, 21): "2.21.0"}
_MAX_BODY_LENGTH = 400


class Request(NamedTuple):
    signature: str
    inputs: NamedArrays
    method: str = "predict"

    @classmethod
    def of(cls, signature: str, inputs: NamedArrays, method: str) -> Self:
        """A call of the signature's own method, if JSON can write its records, or else Predict."""
        is_own = method != "predict" and _examples(inputs) is not None
        return cls(signature, inputs, method if is_own else "predict")

    def body(self) -> str:
        """The request in the JSON of the REST API."""
        head = {} if self.signature == DEFAULT_SIGNATURE else {"signature_name": self.signature}
        if self.method != "predict":
            return json.dumps({**head, "examples": _examples(self.inputs)})
        return json.dumps({**head, "inputs": {name: _json(x) for name, x in self.inputs.items()}})


def commands(
    path: Path, flags: Sequence[str], min_tf_version: str, request: Request | None, for_cuda: bool
) -> dict[str, str]:
    folder = path.absolute()
    if is_version(folder):
        base, setup = folder.parent, ""
        name = _model_name(base)
        mount = _mount(base, f"/models/{name}")
    else:
        # Servers take a folder of numbered versions.
        base = folder.with_name(f"{folder.name}-versions")
        name = _model_name(folder)
        mount = _mount(folder, f"/models/{name}/1")
        link = shlex.join(["ln", "-sfn", str(folder), str(base / "1")])
        setup = f"mkdir -p {shlex.quote(str(base))} && {link} && "
    server = [f"--model_name={name}", f"--model_base_path={base}", f"--rest_api_port={_REST_PORT}"]
    release = tuple(map(int, re.findall(r"\d+", min_tf_version)))[:2]
    tag = next((tag for built_on, tag in _IMAGE_TAGS.items() if release <= built_on), "nightly")
    ports = [word for n in (_GRPC_PORT, _REST_PORT) for word in ("-p", f"127.0.0.1:{n}:{n}")]
    # TF Serving has no handler for SIGTERM, so as process 1 it would ignore `docker stop`.
    docker = [
        "docker",
        "run",
        "--rm",
        "--init",
        *ports,
        "--mount",
        mount,
        "-e",
        f"MODEL_NAME={name}",
    ]
    own_flags = [flag for flag in flags if flag != XLA_FLAG]
    result = {
        "jax2tf": setup + shlex.join(["jax2tf", "serve", *server, *own_flags]),
        "tensorflow_model_server": setup + shlex.join(["tensorflow_model_server", *server, *flags]),
        "docker": shlex.join([*docker, f"tensorflow/serving:{tag}", *flags]),
    }
    if for_cuda:
        image = f"tensorflow/serving:{tag}-gpu"
        result["docker_gpu"] = shlex.join([*docker, "--gpus", "all", image, *flags])
    if request:
        result["curl"] = _curl(folder, name, request)
    return result


def _model_name(folder: Path) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", folder.name).strip("_-") or "model"


def _mount(source: Path, target: str) -> str:
    """Docker reads this as a line of CSV."""
    field = f"source={source}"
    if re.search(r'[",\n]', field):
        field = '"' + field.replace('"', '""') + '"'
    return f"type=bind,{field},target={target},readonly"


def _curl(folder: Path, name: str, request: Request) -> str:
    """A short request is in the line itself, and a long one is piped in."""
    url = f"http://localhost:{_REST_PORT}/v1/models/{name}:{request.method}"
    is_small = sum(array.size for array in request.inputs.values()) < _MAX_BODY_LENGTH
    if is_small and len(body := request.body()) <= _MAX_BODY_LENGTH:
        return shlex.join(["curl", "-d", body, url])
    return f"jax2tf inspect {shlex.quote(str(folder))} --request | curl -d @- {url}"


def _examples(inputs: NamedArrays) -> list[dict[str, Any]] | None:
    """The features of each record. A SequenceExample's feature lists have no JSON."""
    records, *others = inputs.values()
    if others or not records.dtype.hasobject:
        return None
    try:
        examples = list(map(tf.train.Example.FromString, records.flat))
    except message.DecodeError:  # a model from elsewhere does not say which features it reads
        return [{}]
    if any(map(len, map(unknown_fields.UnknownFieldSet, examples))):
        return None
    return [
        {key: _values(feature) for key, feature in sorted(example.features.feature.items())}
        for example in examples
    ]


def _values(feature: tf.train.Feature) -> list[Any]:
    kind = feature.WhichOneof("kind")
    return _json(np.array(getattr(feature, kind).value if kind else [], object))


def _json(array: np.ndarray) -> Any:
    if array.ndim:
        return [_json(np.asarray(row, array.dtype)) for row in array]
    value = array.item()
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"b64": base64.b64encode(value).decode()}
    return float(f"{value:.3g}") if isinstance(value, float) else value
