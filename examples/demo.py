"""Export a classifier, ask it about a photo, time it and serve it: `python -m examples.demo`."""

import base64
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf

from benchmarks._contest import Contest
from benchmarks._model import Model, floats
from examples import hub, imagenet, mobilenet

HOST = "127.0.0.1"
START_SECONDS = 120


def show(labels: Sequence[str], scores: Sequence[float]) -> None:
    for label, score in zip(labels, scores):
        print(f"  {score:6.1%}  {label}")


def classify(path: Path, photo: bytes) -> None:
    model = tf.saved_model.load(str(path))
    answer = model.signatures["serving_default"](images=tf.constant([photo]))
    show([label.decode() for label in answer["labels"].numpy()[0]], answer["scores"].numpy()[0])


def race() -> None:
    model = Model(mobilenet.mobilenet, hub.weights(mobilenet.MODEL), [floats(224, 224, 3)], (1, 8))
    contest = Contest("mobilenet", model)
    ours = contest.save()
    for batch in model.batches:
        row = contest.race(ours, batch)
        times = ", ".join(f"{side} {seconds * 1e3:.1f} ms" for side, seconds in row.costs.items())
        print(f"  batch {batch}: {row.gain:.1f}x as fast as upstream ({times})")


def request(port: int, method: str, route: str, body: Any = None) -> Any:
    with closing(http.client.HTTPConnection(HOST, port, timeout=60)) as connection:
        connection.request(method, route, body and json.dumps(body))
        return json.load(connection.getresponse())


@contextmanager
def serving(base_path: Path) -> Iterator[int]:
    """Runs `jax2tf serve` on a free port, and yields that port once the model is ready."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--model_name=mobilenet", f"--model_base_path={base_path}", "--port=0"]
    command = [sys.executable, "-m", "jax2tf", "serve", *flags, f"--rest_api_port={port}"]
    with subprocess.Popen(command) as server:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit("The server did not start.")
                time.sleep(0.2)
            yield port
        finally:
            server.terminate()


def is_ready(port: int) -> bool:
    try:
        versions = request(port, "GET", "/v1/models/mobilenet").get("model_version_status", [])
    except OSError:
        return False
    return any(version["state"] == "AVAILABLE" for version in versions)


def main(folder: Path) -> None:
    base_path = folder / "mobilenet"
    print("1. Export MobileNetV2 from JAX, with image decoding and labels in the graph")
    print(imagenet.export(base_path, mobilenet.mobilenet, hub.weights(mobilenet.MODEL), version=1))

    print("\n2. Reload it and classify a photo of a cup of coffee")
    classify(base_path / "1", imagenet.photo("coffee.png"))

    print("\n3. Time the network against jax.experimental.jax2tf (upstream)")
    race()

    print("\n4. Start `jax2tf serve` and send it a photo of a cat over REST", flush=True)
    body = {"instances": [{"b64": base64.b64encode(imagenet.photo("chelsea.png")).decode()}]}
    with serving(base_path) as port:
        show(**request(port, "POST", "/v1/models/mobilenet:predict", body)["predictions"][0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
