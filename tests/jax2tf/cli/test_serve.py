"""The `serve` command, and the serve extra."""

import ast
import json
import re
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.support.serving import JAX2TF, listens, serving_process, start_post, wait_for

ROOT = Path(__file__).parents[3]


def test_the_printed_commands_serve_and_query_and_sigterm_drains(cli, saved, capfd, monkeypatch):
    commands = json.loads(cli("inspect", saved, "--json").out)["commands"]
    # TF Serving's flags for this model include the one for XLA. Later ports override its own.
    command = [*JAX2TF, "serve", *shlex.split(commands["tensorflow_model_server"])[1:]]
    name = next(word for word in command if word.startswith("--model_name")).partition("=")[2]
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    monkeypatch.setenv("no_proxy", "*")
    with serving_process(command) as (client, process):
        curl = commands["curl"].replace("localhost:8501", f"127.0.0.1:{client.rest_api_port}")
        reply = subprocess.run(shlex.split(curl), capture_output=True, check=True).stdout
        x = json.loads(shlex.split(curl)[2])["inputs"]["x"]
        expected = np.tanh(x @ np.full((4, 8), 0.5))
        np.testing.assert_allclose(json.loads(reply)["outputs"], expected, atol=1e-6)

        body = b'{"inputs": [[0, 0, 0, 0]]}'
        with start_post(client, len(body), model=name, expect=True) as taken:
            assert taken.recv(1000).startswith(b"HTTP/1.1 100")
            process.send_signal(signal.SIGTERM)
            wait_for(lambda: not (listens(client.rest_api_port) or listens(client.port)))
            taken.sendall(body)
            assert taken.recv(12) == b"HTTP/1.1 200"
        assert process.wait(60) == 0
    log = capfd.readouterr().err.splitlines()
    assert len(log) == 5
    assert all(re.match(r"\S+ \S+ INFO ", line) for line in log)
    assert "gRPC is at 127.0.0.1:" in log[2]


@pytest.mark.parametrize("module", ["uvicorn", "grpc"])
def test_a_missing_package_names_the_extra(cli, monkeypatch, module):
    monkeypatch.delitem(sys.modules, "jax2tf.saved_models.serving.server")
    monkeypatch.setitem(sys.modules, module, None)
    code, _, err = cli("serve", "--model_base_path=m")
    assert code == 1
    assert f"needs {module}" in err
    assert 'pip install ".[serve]"' in err


def test_the_extra_lists_all_that_the_server_imports(monkeypatch):
    monkeypatch.setitem(sys.modules, "setuptools", mock.MagicMock())
    extra = runpy.run_path(str(ROOT / "setup.py"))["EXTRAS"]["serve"]
    listed = {re.match(r"[\w-]+", requirement)[0] for requirement in extra}
    imported = set()
    for file in (ROOT / "saved_models/serving").glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    imported -= {*sys.stdlib_module_names, "jax2tf", "tensorflow", "numpy", "google"}
    packages = {"grpc": "grpcio", "tensorflow_serving": "tensorflow-serving-api"}
    assert {packages.get(name, name.replace("_", "-")) for name in imported} <= listed
