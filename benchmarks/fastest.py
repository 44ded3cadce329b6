"""`backend="fastest"` against upstream's export, both behind `jax2tf serve`.

One client sends one row a request over gRPC, so the times include the protocol.
"""

import statistics
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import grpc
import jax
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from benchmarks import _exporters
from benchmarks._contest import base_path, upstream_exports
from benchmarks._loaded import input_name
from benchmarks._servers import server
from benchmarks.families import FAMILIES, HELD_OUT, select
from benchmarks.harness import Call, Row, compare
from jax2tf.saved_models.store.inspect import inspect


def run(*names: str) -> Iterator[Row]:
    """Times the models that are named, or else the first of each family."""
    firsts = [next(iter(models)) for family, models in FAMILIES.items() if family not in HELD_OUT]
    paths, cases = {}, {}
    for family, name in select(names or firsts):
        model = FAMILIES[family][name]()
        paths[name] = _exporters.with_jax2tf(
            model, base_path(name, "fastest"), backend="fastest", version=1
        )
        peers = {f"{name}-{path.name}": path for path in upstream_exports(name, model)}
        paths |= peers
        inputs = model.example(1)
        cases[name] = list(peers), inputs, jax.jit(model.fn)(model.params, *inputs)

    gains = []
    with tempfile.NamedTemporaryFile("w") as config:
        config.write(model_config(paths))
        config.flush()
        with (
            server(["jax2tf", "serve", f"--model_config_file={config.name}", "--port"]) as port,
            grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
        ):
            stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
            for name, (peer_names, inputs, expected) in cases.items():
                sides = {
                    "jax2tf": predict(stub, name, inputs),
                    "upstream": [predict(stub, peer, inputs) for peer in peer_names],
                }
                (choice,) = inspect(paths[name] / "1").signatures["serving_default"].choices
                note = f"{choice.engine}, {choice.milliseconds[choice.engine]} ms in the engine"
                work = f'{name} over gRPC, one row, backend="fastest"'
                row = compare(work, sides, expected, note=note)
                gains.append(row.gain)
                yield row
    costs = {"jax2tf": 1, "upstream": statistics.geometric_mean(gains)}
    yield Row('backend="fastest" over gRPC, geometric mean', costs, "relative", target=2.5)


def model_config(paths: Mapping[str, Path]) -> str:
    entries = [
        f'config {{ name: "{name}" base_path: "{path}" model_platform: "tensorflow" }}'
        for name, path in paths.items()
    ]
    return f"model_config_list {{ {' '.join(entries)} }}"


def predict(stub: Any, name: str, inputs: tuple[np.ndarray, ...]) -> Call:
    tensors = {input_name(index): tf.make_tensor_proto(x) for index, x in enumerate(inputs)}
    request = predict_pb2.PredictRequest(model_spec={"name": name}, inputs=tensors)
    return lambda: [tf.make_ndarray(tensor) for tensor in stub.Predict(request).outputs.values()]
