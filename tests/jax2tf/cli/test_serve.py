"""The `serve` command, and the serve extra."""

import ast
import contextlib
import gc
import json
import re
import runpy
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from jax2tf import Error
from jax2tf.saved_models.serving import server
from jax2tf.saved_models.serving.options import DRAIN_SECONDS
from tests.support.serving import JAX2TF, listens, serving_process, start_post, wait_for

ROOT = Path(__file__).parents[3]
# Every flag of TF Serving, with its default on a machine of four cores.
TF_SERVING_FLAGS = shlex.split("""
    port=8500 grpc_socket_path= rest_api_port=0 rest_api_num_threads=16 rest_api_timeout_in_ms=30000
    rest_api_enable_cors_support=false enable_batching=false batching_parameters_file=
    allow_version_labels_for_unavailable_models=false enable_per_model_batching_parameters=false
    model_config_file= model_config_file_poll_wait_seconds=0 model_name=default model_base_path=
    num_load_threads=0 num_unload_threads=0 max_num_load_retries=5
    load_retry_interval_micros=60000000 file_system_poll_wait_seconds=1 flush_filesystem_caches=true
    tensorflow_session_parallelism=0 tensorflow_session_config_file=
    tensorflow_intra_op_parallelism=0 use_alts_credentials=false tensorflow_inter_op_parallelism=0
    ssl_config_file= platform_config_file= saved_model_tags=serve
    per_process_gpu_memory_fraction=0.000000 grpc_channel_arguments= grpc_max_threads=16
    enable_model_warmup=true num_request_iterations_for_warmup=0 version=false
    monitoring_config_file= remove_unused_fields_from_bundle_metagraph=true
    prefer_tflite_model=false num_tflite_pools=4 num_tflite_interpreters_per_pool=1
    enable_signature_method_name_check=false enable_profiler=true xla_cpu_compilation_enabled=false
    xla_gpu_compilation_enabled=false mixed_precision= thread_pool_factory_config_file=
    skip_initialize_tpu=false enable_grpc_healthcheck_service=false
    enable_serialization_as_tensor_content=false
""")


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
    assert len(log) == 6
    assert "--max_tensor_memory_in_mb" in log[3]
    assert all(re.match(r"\S+ \S+ INFO ", line) for line in log)
    assert "gRPC is at 127.0.0.1:" in log[2]


def test_a_drained_server_waits_only_briefly_for_a_model_that_is_stuck(cli, monkeypatch):
    @contextlib.contextmanager
    def stopped_at_once(options, gives_up):
        signal.raise_signal(signal.SIGTERM)
        yield

    timer = mock.Mock()
    monkeypatch.setattr(server, "Server", stopped_at_once)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(threading, "Timer", timer)
    assert cli("serve", "--model_base_path=m").code == 0
    while_draining, afterwards = (call.args[0] for call in timer.call_args_list)
    # Docker kills a container 10 seconds after it asks it to stop.
    assert afterwards < 10 < DRAIN_SECONDS < while_draining


@pytest.fixture
def started(monkeypatch):
    """The options of each server that the command would start."""
    options = []

    def record(given, gives_up):
        options.append(given)
        raise Error("far enough")

    monkeypatch.setattr(server, "Server", record)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    return options


def test_every_flag_of_tf_serving_is_taken_or_logged(cli, started, caplog):
    assert len(TF_SERVING_FLAGS) == 48
    cli("serve", *(f"--{flag}" for flag in TF_SERVING_FLAGS), "--model_base_path=m")
    assert (started[0].grpc_max_threads, started[0].xla_cpu_compilation_enabled) == (16, False)
    logged = [re.match(r"Ignoring --(\w+): .", line)[1] for line in caplog.messages]
    names = {flag.partition("=")[0] for flag in TF_SERVING_FLAGS}
    assert sorted(logged) == sorted(names - vars(started[0]).keys() - {"version"})


@pytest.mark.parametrize(
    ("ending", "value"),
    [("", True), ("=1", True), ("=TRUE", True), ("=0", False), ("=False", False)],
)
def test_switches_have_tf_servings_spellings(cli, started, ending, value):
    cli("serve", "--model_base_path=m", f"--enable_batching{ending}")
    assert started[0].enable_batching is value


def test_an_unknown_argument_is_a_warning_and_a_bad_value_an_error(cli, started, caplog):
    cli("serve", "--ssl_config_fil=a", "stray", "--model_base_path=m", "--rest_api_timeout_in_ms=0")
    assert (started[0].model_base_path, started[0].rest_api_timeout_in_ms) == ("m", 0)
    assert "--ssl_config_fil=a. Did you mean --ssl_config_file?" in caplog.text
    assert "unknown argument stray" in caplog.text
    for flag in ("--num_load_threads=many", "--enable_batching=yes", "--use_alts_credentials"):
        assert cli("serve", "--model_base_path=m", flag).code == 2
    assert len(started) == 1


def test_version_needs_no_model(cli):
    code, out, _ = cli("serve", "--version")
    assert (code, out.splitlines()[1]) == (0, f"TensorFlow Library: {tf.__version__}")


@pytest.mark.parametrize("module", ["uvicorn", "grpc"])
def test_a_missing_package_names_the_extra(cli, monkeypatch, module):
    for name in ("server", "rest.listener", "rpc.listener"):
        monkeypatch.delitem(sys.modules, f"jax2tf.saved_models.serving.{name}")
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
    for file in (ROOT / "saved_models/serving").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    imported -= {*sys.stdlib_module_names, "jax2tf", "tensorflow", "numpy", "google"}
    packages = {"grpc": "grpcio", "tensorflow_serving": "tensorflow-serving-api"}
    packages |= {"grpc_health": "grpcio-health-checking", "grpc_reflection": "grpcio-reflection"}
    assert {packages.get(name, name.replace("_", "-")) for name in imported} <= listed
