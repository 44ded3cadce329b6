"""Flags and configuration files, as users write and save them."""

import contextlib
import random
from pathlib import Path

import pytest

from jax2tf import Error
from jax2tf.saved_models.runtime.batching import Batching
from jax2tf.saved_models.serving.config import (
    ModelConfig,
    read_batching,
    read_models,
    read_session_config,
)
from jax2tf.saved_models.serving.options import ConfigError, ServerOptions
from tests.support.serving import mutate

MODELS = """\
# One model.
model_config_list {
  config {
    name: "m"
    base_path: "/modèles/m 1/"
    model_platform: "tensorflow"
    model_version_policy { specific { versions: 1 versions: 2 } }
    version_labels { key: "stable" value: 1 }
  }
}
"""
BATCHING = """\
max_batch_size { value: 8 }
batch_timeout_micros { value: 500 }
max_enqueued_batches { value: 3 }
num_batch_threads { value: 1 }
thread_pool_name { value: "batches" }
allowed_batch_sizes: 2
allowed_batch_sizes: 8
"""
OLD_STYLE = 'config { name: "m" base_path: "a" model_type: TENSORFLOW }'
SPLIT_AT_4 = """
max_batch_size { value: 8 }
enable_large_batch_splitting { value: true }
max_execution_batch_size { value: 4 }
"""


def models(path):
    return read_models(ServerOptions(model_config_file=str(path)))


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("{ ", "{\t").replace(" {", ": {").rstrip().encode(),
    ],
    ids=["plain", "bom", "crlf", "cr", "spacing"],
)
def test_files_mean_the_same_however_they_are_saved(tmp_path, save):
    (tmp_path / "m").write_bytes(save(MODELS))
    (tmp_path / "b").write_bytes(save(BATCHING))
    expected = ModelConfig("m", Path("/modèles/m 1"), None, frozenset([1, 2]), {"stable": 1})
    assert models(tmp_path / "m") == [expected]
    assert read_batching(tmp_path / "b") == Batching(1, 8, 500, 3, (2, 8))


def test_what_only_tf_serving_refuses_is_logged_once(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plain").write_text(MODELS)
    models(tmp_path / "plain")
    assert not caplog.messages
    (tmp_path / "m").write_text(MODELS.replace("/modèles/m 1/", "listed"), "utf-8-sig")
    for _ in range(2):
        models(tmp_path / "m")
        read_models(ServerOptions(model_base_path="flag"))
    mark, listed, flag = caplog.messages
    assert f"TF Serving refuses {tmp_path}/m. Save it as UTF-8 without a byte-order mark" == mark
    assert f"'listed'. Give it '{tmp_path}/listed'" in listed
    assert f"'flag'. Give it '{tmp_path}/flag'" in flag


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (models, None, "No such file"),
        (models, MODELS.encode("utf-16"), "Save it as UTF-8"),
        (models, " " * 2**21, "over 1 MiB"),
        (models, "", "no model_config_list"),
        (models, '{"model_config_list": {}}', "not a text ModelServerConfig: 1:1"),
        (models, MODELS.replace("name:", "nme:"), '4:5 .* no field named "nme"'),
        (models, MODELS.replace('name: "m"', ""), "needs a name"),
        (models, MODELS.replace("m 1", r"\0"), "valid base_path"),
        (models, MODELS.replace('"tensorflow"', '"jax"'), "must be 'tensorflow'"),
        (models, MODELS.replace('model_platform: "tensorflow"', ""), "must be 'tensorflow'"),
        (models, MODELS.replace("name:", "model_type: TENSORFLOW name:"), "no model_type"),
        (models, MODELS.replace("name:", "logging_config {} name:"), "can log requests"),
        (models, "model_config_list {" + OLD_STYLE * 2 + "}", "twice"),
        (read_batching, "max_batch_size: 8", 'Expected "{"'),
        (read_batching, "max_batch_size { value: 0 }", "max_batch_size is 0"),
        (read_batching, "num_batch_threads { value: 1000000 }", "from 1 to 1024"),
        (read_batching, BATCHING + "allowed_batch_sizes: 4", "must rise and end at 8"),
        (read_batching, SPLIT_AT_4 + "allowed_batch_sizes: [2, 4]", "must rise and end at 8"),
    ],
    ids=lambda value: str(value)[:12] if not callable(value) else value.__name__,
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, read, text, cause):
    path = tmp_path / "bad.config"
    if text is not None:
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(ConfigError, match=cause) as caught:
        read(path)
    assert str(path) in str(caught.value)


@pytest.mark.filterwarnings("ignore:.*escape sequence")
@pytest.mark.parametrize(
    ("read", "text"), [(models, MODELS), (read_batching, BATCHING)], ids=["models", "batching"]
)
def test_fuzzed_files_are_read_or_refused(tmp_path, read, text):
    rng, accepted = random.Random(0), 0
    for _ in range(500):
        (tmp_path / "fuzzed").write_bytes(mutate(text.encode(), rng))
        with contextlib.suppress(Error):
            read(tmp_path / "fuzzed")
            accepted += 1
    assert 0 < accepted < 500


def test_the_sizes_of_split_batches_end_at_max_batch_size(tmp_path):
    (tmp_path / "b").write_text(SPLIT_AT_4 + "allowed_batch_sizes: [2, 4, 8]")
    assert read_batching(tmp_path / "b").allowed_batch_sizes == (2, 4)


@pytest.mark.parametrize(
    ("flags", "threads"),
    [
        ({}, (3, 0)),
        ({"tensorflow_session_parallelism": 2}, (2, 2)),
        ({"tensorflow_session_parallelism": 2, "tensorflow_inter_op_parallelism": 5}, (0, 5)),
    ],
)
def test_flags_override_the_session_config_file(tmp_path, flags, threads):
    (tmp_path / "s").write_text(
        "intra_op_parallelism_threads: 3 gpu_options { allow_growth: true }"
    )
    flags = flags | {"tensorflow_session_config_file": str(tmp_path / "s")}
    config = read_session_config(
        ServerOptions(model_base_path="m", per_process_gpu_memory_fraction=0.5, **flags)
    )
    assert (config.intra_op_parallelism_threads, config.inter_op_parallelism_threads) == threads
    assert config.gpu_options.allow_growth
    assert config.gpu_options.per_process_gpu_memory_fraction == 0.5


def test_the_defaults_are_tf_servings_but_for_the_host():
    options = ServerOptions(model_base_path="m")
    assert (options.port, options.rest_api_port, options.rest_api_timeout_in_ms) == (8500, 0, 30000)
    assert options.host == "127.0.0.1"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"model_base_path": ""}, "give --model_base_path or --model_config_file"),
        ({"model_name": ""}, "--model_name is empty"),
        ({"port": 0}, "nothing would be served"),
        ({"port": 70000}, "--port is 70000, but must be at most 65535"),
        ({"rest_api_port": 8500}, "both 8500"),
        ({"file_system_poll_wait_seconds": float("nan")}, "is nan, but must be"),
        ({"batching_parameters_file": "b"}, "without --enable_batching"),
        ({"use_alts_credentials": True}, "--use_alts_credentials is not supported"),
        ({"ssl_config_file": "s", "port": 0, "rest_api_port": 1}, "protects only gRPC"),
        (
            {f"tensorflow_{kind}_parallelism": 1 for kind in ("session", "intra_op", "inter_op")},
            "not all three",
        ),
    ],
)
def test_bad_flags_are_named(flags, cause):
    with pytest.raises(ConfigError, match=cause):
        read_models(ServerOptions(**{"model_base_path": "m"} | flags))
