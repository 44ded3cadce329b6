"""`jax2tf serve` against upstream's export, on the same REST and gRPC requests.

Upstream has no server, and its exports need XLA. Its peer is the better of FastAPI with uvicorn,
which is what its users write, and of our own server, which gives it batching too. Each side is
reported at its best setting: with and without batching, FastAPI's handler in a thread and on the
event loop, and with TensorFlow's usual threads and with one per op.

MobileNetV2 takes minutes behind upstream, so it runs only when named: `serving:mobilenet`.
"""

import contextlib
import dataclasses
import json
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

from benchmarks import _exporters, _fastapi_server, _load, families
from benchmarks._loaded import input_name
from benchmarks._model import TOKEN_IDS, Model
from benchmarks._servers import Servers
from benchmarks.harness import Row, check
from examples import minilm

ROUNDS = 3
LENGTHS = range(8, 49, 10)
PEER = "upstream behind our server"
FASTAPI = "upstream behind FastAPI"
ONE_THREAD = {"TF_NUM_INTRAOP_THREADS": "1"}
# XLA compiles for each batch size, so upstream's batches are padded to a few.
FEW_BATCH_SIZES = "max_batch_size { value: 16 } allowed_batch_sizes: [1, 4, 16]"


class Setting(NamedTuple):
    side: str
    port: int
    route: str


class Protocol(NamedTuple):
    """How named inputs become a request, and a reply the one output."""

    label: str
    encode: Callable[[Mapping[str, np.ndarray]], bytes]
    decode: Callable[[bytes], np.ndarray]


def _to_json(inputs: Mapping[str, np.ndarray]) -> bytes:
    return json.dumps({"inputs": {name: x.tolist() for name, x in inputs.items()}}).encode()


def _to_proto(inputs: Mapping[str, np.ndarray]) -> bytes:
    tensors = {name: tf.make_tensor_proto(x) for name, x in inputs.items()}
    return PredictRequest(model_spec={"name": "default"}, inputs=tensors).SerializeToString()


def _from_proto(reply: bytes) -> np.ndarray:
    (tensor,) = PredictResponse.FromString(reply).outputs.values()
    return tf.make_ndarray(tensor)


REST = Protocol("", _to_json, lambda reply: np.float32(json.loads(reply)["outputs"]))
GRPC = Protocol(" over gRPC", _to_proto, _from_proto)


@dataclasses.dataclass(frozen=True)
class Traffic:
    """Distinct requests, and how many are drawn from them in each round."""

    work: str
    model: Model
    requests: Sequence[Sequence[np.ndarray]]
    count: int
    has_grpc_row: bool = False


def tiny() -> Traffic:
    network = nn.Sequential([nn.Dense(16), nn.relu, nn.Dense(4)])
    model = families.from_linen(network, families.floats(8), large=1)
    return Traffic("a tiny MLP", model, [model.example(1)], 1000, has_grpc_row=True)


def mobilenet() -> Traffic:
    model = families.MODELS["mobilenet"]()
    return Traffic("MobileNetV2", model, [model.example(1)], 32)


def mixed_minilm() -> Traffic:
    model = dataclasses.replace(
        families.MODELS["minilm"](),
        inputs=minilm.INPUTS,
        shapes="batch, length",
        constraints=minilm.CONSTRAINTS,
    )
    random = np.random.default_rng(0)
    requests = [
        (random.integers(1, TOKEN_IDS, (1, n), np.int32), np.ones((1, n), np.int32))
        for n in LENGTHS
    ]
    return Traffic(f"MiniLM at {len(LENGTHS)} lengths", model, requests, 128)


TRAFFIC: dict[str, Callable[[], Traffic]] = {
    "tiny": tiny,
    "mobilenet": mobilenet,
    "minilm": mixed_minilm,
}


def run(*names: str) -> Iterator[Row]:
    for name in names or ("tiny", "minilm"):
        traffic = TRAFFIC[name]()
        with servers(traffic.model) as settings:
            over_grpc = [s for s in settings if s.route == _load.GRPC_PREDICT]
            yield from measure(traffic, [s for s in settings if s not in over_grpc], REST)
            if traffic.has_grpc_row:
                yield from measure(traffic, over_grpc, GRPC)


@contextlib.contextmanager
def servers(model: Model) -> Iterator[list[Setting]]:
    """Starts every setting of both sides."""
    with tempfile.TemporaryDirectory() as folder, Servers() as processes:
        ours = _exporters.with_jax2tf(model, Path(folder, "jax2tf"), version=1)
        theirs = _exporters.with_upstream(model, Path(folder, "upstream", "1"))
        batch_sizes = Path(folder, "batch_sizes")
        batch_sizes.write_text(FEW_BATCH_SIZES)
        settings = []
        for side, base, flags in [
            ("jax2tf", ours, []),
            (
                PEER,
                theirs.parent,
                [f"--batching_parameters_file={batch_sizes}", "--batch_without_proof"],
            ),
        ]:
            serve = ["jax2tf", "serve", f"--model_base_path={base}"]
            batching = ["--enable_batching", *flags]
            for options, threads in [([], {}), (batching, {}), (batching, ONE_THREAD)]:
                grpc_port = processes.free_port()
                command = [*serve, *options, f"--port={grpc_port}", "--rest_api_port"]
                port = processes.start(command, threads)
                settings.append(Setting(side, grpc_port, _load.GRPC_PREDICT))
                settings.append(Setting(side, port, "/v1/models/default:predict"))
        for threads in ({}, ONE_THREAD):
            port = processes.start([_fastapi_server.__name__, str(theirs)], threads)
            settings += [Setting(FASTAPI, port, route) for route in _fastapi_server.ROUTES]
        processes.wait_until_ready()
        yield settings


def measure(traffic: Traffic, settings: Sequence[Setting], protocol: Protocol) -> Iterator[Row]:
    model, jitted = traffic.model, jax.jit(traffic.model.fn)
    bodies = [
        protocol.encode({input_name(i): x for i, x in enumerate(inputs)})
        for inputs in traffic.requests
    ]
    expected = [jitted(model.params, *inputs) for inputs in traffic.requests]
    order = np.random.default_rng(0).integers(len(bodies), size=traffic.count)

    def send(setting: Setting) -> _load.Load:
        load = _load.send(setting.port, setting.route, [bodies[index] for index in order])
        for index, reply in zip(order[: 2 * _load.CLIENTS], load.replies):
            check(setting.side, protocol.decode(reply), expected[index])
        return load

    work = f"serving {traffic.work}{protocol.label}, {_load.CLIENTS} clients"
    processes = {setting.port: setting for setting in settings}.values()
    if len(bodies) > 1:
        first = fastest({setting: send(setting) for setting in processes})
        loads = {setting.side: [load] for setting, load in first.items()}
        yield summarize(f"{work}, first {traffic.count} requests, with their compiles", loads)
        work += ", every length seen before"
    else:
        for setting in processes:
            _load.send(setting.port, setting.route, bodies)
    best = fastest({setting: send(setting) for setting in settings})
    rounds = [[send(setting) for setting in best] for _ in range(ROUNDS)]
    yield summarize(work, {setting.side: loads for setting, loads in zip(best, zip(*rounds))})


def fastest(loads: Mapping[Setting, _load.Load]) -> dict[Setting, _load.Load]:
    """Each side's best setting."""
    sides = dict.fromkeys(setting.side for setting in loads)
    best = [
        min((s for s in loads if s.side == side), key=lambda s: loads[s].seconds) for side in sides
    ]
    return {setting: loads[setting] for setting in best}


def summarize(work: str, rounds: Mapping[str, Sequence[_load.Load]]) -> Row:
    costs, notes = {}, []
    for side, loads in rounds.items():
        costs[side] = statistics.median(load.seconds / len(load.replies) for load in loads)
        p50, p99 = np.percentile([load.latencies for load in loads], [50, 99]) * 1000
        notes.append(f"{side}: {1 / costs[side]:,.0f} requests/s, p50 {p50:.1f}, p99 {p99:.1f} ms")
    ours, *peers = costs.items()
    best_peer_first = dict([ours, *sorted(peers, key=lambda peer: peer[1])])
    return Row(work, best_peer_first, target=2, note="; ".join(notes))
