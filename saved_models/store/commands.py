"""The shell commands that serve a model and query it. Needs no JAX."""

import base64
import dataclasses
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jax2tf._base.types import NamedArrays

from .folder import DEFAULT_SIGNATURE, is_version

XLA_FLAG = "--xla_cpu_compilation_enabled=true"
BATCHING_FLAGS = ["--enable_batching=true", "--enable_per_model_batching_parameters=true"]

_GRPC_PORT, _REST_PORT = 8500, 8501
_IMAGE_RELEASE = (2, 19)
_IMAGE = "tensorflow/serving:2.19.1"
_MAX_BODY_LENGTH = 400


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A dtype's name and a shape. None is a size, or a rank, that is left open."""

    dtype: str
    shape: tuple[int | None, ...] | None

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.dtype}[{sizes}]"


@dataclasses.dataclass(frozen=True)
class Request:
    signature: str
    inputs: Mapping[str, Tensor]
    example: NamedArrays | None


def commands(
    path: Path, flags: Sequence[str], min_tf_version: str, request: Request | None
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
    release = tuple(map(int, re.findall(r"\d+", min_tf_version)))
    image = _IMAGE if release <= _IMAGE_RELEASE else "tensorflow/serving:latest"
    ports = [word for n in (_GRPC_PORT, _REST_PORT) for word in ("-p", f"127.0.0.1:{n}:{n}")]
    docker = ["docker", "run", "--rm", *ports, "--mount", mount, "-e", f"MODEL_NAME={name}", image]
    own_flags = [flag for flag in flags if flag != XLA_FLAG]
    result = {
        "jax2tf": setup + shlex.join(["jax2tf", "serve", *server, *own_flags]),
        "tensorflow_model_server": setup + shlex.join(["tensorflow_model_server", *server, *flags]),
        "docker": shlex.join([*docker, *flags]),
    }
    if request:
        result["curl"] = _curl(f"http://localhost:{_REST_PORT}/v1/models/{name}:predict", request)
    return result


def _model_name(folder: Path) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", folder.name).strip("_-") or "model"


def _mount(source: Path, target: str) -> str:
    """Docker reads this as a line of CSV."""
    field = f"source={source}"
    if re.search(r'[",\n]', field):
        field = '"' + field.replace('"', '""') + '"'
    return f"type=bind,{field},target={target},readonly"


def _curl(url: str, request: Request) -> str:
    """Sends the stored example if it is short, and else ones of its shapes."""
    head = {} if request.signature == DEFAULT_SIGNATURE else {"signature_name": request.signature}
    example = request.example
    if example and sum(array.size for array in example.values()) < _MAX_BODY_LENGTH:
        body = json.dumps({**head, "inputs": {name: _json(x) for name, x in example.items()}})
        if len(body) <= _MAX_BODY_LENGTH:
            return shlex.join(["curl", "-d", body, url])
    values = []
    for name, tensor in request.inputs.items():
        shape = example[name].shape if example else [size or 1 for size in tensor.shape or ()]
        value = {"bool": "True", "string": _FILE}.get(tensor.dtype, "1")
        for size in reversed(shape):
            value = f"[{value}]" if size == 1 else f"[{value}] * {size}"
        values.append(f"{json.dumps(name)}: {value}")
    fields = [f"{json.dumps(key)}: {json.dumps(text)}" for key, text in head.items()]
    body = "{" + ", ".join([*fields, '"inputs": {' + ", ".join(values) + "}"]) + "}"
    imports = "base64, json, sys" if _FILE in body else "json"
    script = ["python3", "-c", f"import {imports}; print(json.dumps({body}))"]
    return f"{shlex.join(script + ['FILE'] * (_FILE in body))} | curl -d @- {url}"


_FILE = '{"b64": base64.b64encode(open(sys.argv[1], "rb").read()).decode()}'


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
