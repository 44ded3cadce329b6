"""Versions come and go while the server runs."""

import collections
import contextlib
import gc
import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from jax2tf import ModelError
from jax2tf.saved_models.serving.config import read_models
from jax2tf.saved_models.serving.models import ModelSpec
from jax2tf.saved_models.serving.options import ServerOptions
from jax2tf.saved_models.serving.server import Server
from jax2tf.saved_models.serving.service import Service
from tests.support.serving import (
    edited_graph,
    mutate,
    only,
    publish,
    request,
    save_signatures,
    serving,
    signature,
    spec,
    wait_for,
    write_config,
    write_warmup,
)


def save_version(path, version):
    """Answers with its version twice: from the graph, and from the weights."""
    weight = tf.Variable(float(version))
    answer = signature(lambda x: {"graph": x * version, "weights": x * weight}, x=spec([None]))
    save_signatures(path, answer, weight=weight)
    write_warmup(path, [request(x=[1])])
    return path


@pytest.mark.parametrize("batching", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_rollouts_under_load_fail_no_request_and_never_mix_versions(tmp_path, batching):
    broken, last = 11, 21
    base, staged = tmp_path / "base", tmp_path / "staged"
    for version in range(1, last + 1):
        save_version(staged / str(version), version)
    next((staged / str(broken)).glob("variables/*.data-*")).write_bytes(b"cut")
    publish(staged / "1", base, 1)
    done = threading.Event()
    answered = collections.Counter()

    def ask_rest(connection):
        connection.request("POST", "/v1/models/m:predict", '{"inputs": [1, 1]}')
        outputs = json.load(connection.getresponse())["outputs"]
        return {*outputs["graph"], *outputs["weights"]}

    def ask_grpc(stub):
        reply = stub.Predict(request(x=[1, 1]), 120)
        values = [value for tensor in reply.outputs.values() for value in tensor.float_val]
        return {*values, reply.model_spec.version.value}

    def keep_asking(client, index):
        newest = 0
        with client.connect() as connection:
            while not done.wait(0.05):
                (version,) = ask_rest(connection) if index % 2 else ask_grpc(client.prediction)
                assert version >= newest
                newest = version
                answered[version] += 1

    with serving(base, enable_batching=batching) as client, ThreadPoolExecutor(32) as pool:
        clients = [pool.submit(keep_asking, client, index) for index in range(32)]
        try:
            for version in range(2, last + 1):
                wait_for(lambda: answered[max(set(client.states()) - {broken})])
                publish(staged / str(version), base, version)
                state = "END" if version == broken else "AVAILABLE"
                wait_for(lambda v=version, state=state: client.states().get(v) == state)
            wait_for(lambda: answered[last])
        finally:
            done.set()
            for future in clients:
                future.result()
    assert set(answered) == set(range(1, last + 1)) - {broken}


def test_the_server_follows_the_folders(scales, tmp_path, caplog):
    base = tmp_path / "modèles à servir"
    publish(scales / "1", base, "001")
    (base / "latest").mkdir()
    with serving(f"{base}/") as client:
        assert client.factor() == 1
        second = publish(scales / "2", base, 2)
        wait_for(lambda: client.states() == {2: "AVAILABLE", 1: "END"})
        assert (client.factor(), client.factor("m/versions/1")) == (2, 404)

        second.rename(base / "withdrawn")
        wait_for(lambda: client.factor() == 1)

        # An unmounted disk is no reason to stop serving, but an emptied base path is.
        moved = base.rename(tmp_path / "moved")
        wait_for(lambda: str(base) in caplog.text)
        assert client.factor() == 1
        (moved / "001").rename(moved / "withdrawn too")
        moved.rename(base)
        wait_for(lambda: client.factor() == 404)


def test_a_version_that_is_copied_in_slowly_is_served_once_it_is_whole(scales, tmp_path):
    publish(scales / "1", tmp_path, 1)
    with serving(tmp_path) as client:
        shutil.copytree(scales / "2", tmp_path / "2", ignore=shutil.ignore_patterns("variables"))
        wait_for(lambda: client.states().get(2) == "END")
        status = json.loads(client.http("/v1/models/m/versions/2")[1])["model_version_status"]
        assert "variables" in status[0]["status"]["error_message"]
        assert client.factor() == 1
        shutil.copytree(scales / "2/variables", tmp_path / "2/variables")
        wait_for(lambda: client.factor() == 2)


def test_a_failed_version_is_retried_only_as_often_as_asked(tmp_path):
    (tmp_path / "1").mkdir()
    options = ServerOptions(
        model_base_path=str(tmp_path), max_num_load_retries=2, load_retry_interval_micros=0
    )
    models = Service(options).models
    assert [len(models.update(read_models(options))) for _ in range(5)] == [1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("policy", "versions"),
    [("", [3]), ("all {}", [3, 2, 1]), ("latest { num_versions: 2 }", [3, 2]), ("latest {}", [3])],
)
def test_version_policies(scales, tmp_path, policy, versions):
    path = write_config(tmp_path / "c", ("m", scales, f"model_version_policy {{ {policy} }}"))
    (config,) = read_models(ServerOptions(model_config_file=path))
    assert config.select([2, 3, 1]) == versions


def cut(pattern):
    def damage(version):
        path = next(version.glob(pattern))
        path.write_bytes(path.read_bytes()[:20])

    return damage


def warm(*records):
    return lambda version: write_warmup(version, records)


def cut_warmup(version):
    write_warmup(version, [request(x=[[1, 2]])])
    cut("assets.extra/*")(version)


def save_python_code(version):
    call = lambda x: {"y": tf.numpy_function(np.negative, [x], tf.float32)}
    save_signatures(version, signature(call, x=spec([])))


def add_tag(version):
    with edited_graph(version) as graph:
        graph.meta_info_def.tags.append("gpu")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (cut("saved_model.pb"), "saved_model.pb"),
        (cut("variables/*.index"), "variables"),
        (cut("variables/*.data-*"), "variables"),
        (lambda version: shutil.rmtree(version / "variables"), "variables"),
        (lambda version: (version / "saved_model.pb").unlink(), "saved_model.pb"),
        (save_python_code, "calls tf.py_function"),
        (add_tag, "tags"),
        (lambda version: save_signatures(version, {}), "no signature"),
        (warm(request(x=[1, 2, 3])), r"warm-up: input 'x' has shape \(3,\)"),
        (warm(request("m", "other", x=[[1, 2]])), 'warm-up: .*"other" not found'),
        (warm(b"\xff"), "warm-up file .* is corrupt"),
        (cut_warmup, "warm-up file .* is corrupt"),
        (warm(PredictionLog(session_run_log={}).SerializeToString()), "cannot be replayed"),
        (warm(PredictionLog(classify_log={}).SerializeToString()), "cannot classify"),
        (warm(request(outputs=["z"], x=[[1, 2]])), "output_filter"),
        (warm(*[b""] * 1001), "1000 records"),
    ],
)
def test_start_up_names_the_cause(scales, tmp_path, damage, cause):
    damage(publish(scales / "1", tmp_path / "base", 1))
    with pytest.raises(ModelError, match=cause), serving(tmp_path / "base"):
        pass


def test_flags_choose_the_tags_and_repeat_the_warm_up(tmp_path):
    calls = tf.Variable(0.0)
    count = signature(lambda x: {"y": x + calls.assign_add(1)}, x=spec([None, 2]))
    add_tag(save_signatures(tmp_path / "1", count, calls=calls))
    # A record with no log type is skipped.
    write_warmup(tmp_path / "1", [b"", request(x=[[0, 0]])])
    with serving(tmp_path, saved_model_tags="gpu,serve", num_request_iterations_for_warmup=3) as c:
        assert c.predict(x=[[0, 0]])["y"].tolist() == [[4, 4]]


def test_a_model_that_needs_xla_is_refused_if_xla_is_turned_off(scales, tmp_path):
    double = tf.function(lambda x: 2 * x, jit_compile=True, autograph=False)
    save_signatures(tmp_path / "1", signature(lambda x: {"y": double(x)}, x=spec([None, 2])))
    off = {"xla_cpu_compilation_enabled": False}
    with pytest.raises(ModelError, match="needs XLA"), serving(tmp_path, **off):
        pass
    with serving(scales, **off) as client:
        assert client.factor() == 3


@pytest.mark.parametrize("exists", [False, True])
def test_start_up_waits_for_the_first_version(scales, tmp_path, caplog, exists):
    base = tmp_path / "base"
    if exists:
        base.mkdir()

    def publish_late():
        wait_for(lambda: str(base) in caplog.text)
        publish(scales / "2", base, 2)

    with pytest.raises(ModelError, match="base"), serving(base, file_system_poll_wait_seconds=0):
        pass
    threading.Thread(target=publish_late).start()
    with serving(base) as client:
        assert client.factor() == 2


def test_a_server_that_waits_can_be_stopped(tmp_path):
    with Server(ServerOptions(model_base_path=str(tmp_path)), gives_up=lambda: True) as server:
        assert server.port == 0


def test_no_damage_to_a_graph_stops_the_polling(scales, tmp_path):
    graph = (publish(scales / "1", tmp_path, 0) / "saved_model.pb").read_bytes()
    options, rng = ServerOptions(model_base_path=str(tmp_path)), random.Random(0)
    models = Service(options).models
    assert not models.update(read_models(options))
    with edited_graph(publish(scales / "1", tmp_path, 1)) as edited:
        edited.signature_def["serving_default"].inputs["x"].dtype = 99
    (error,) = models.update(read_models(options))
    assert f"cannot load '{tmp_path / '1'}'" in str(error)
    assert models.find(ModelSpec("default"))[0] == 0
    with quick_collections():
        for version in range(2, 40):
            folder = (tmp_path / str(version - 1)).rename(tmp_path / str(version))
            (folder / "saved_model.pb").write_bytes(mutate(graph, rng))
            errors = models.update(read_models(options))
            assert (models.find(ModelSpec("default"))[0] == version) != bool(errors)


def test_start_up_names_a_version_given_for_a_base_path(scales):
    with pytest.raises(ModelError, match="is a SavedModel itself"), serving(scales / "1"):
        pass


def test_start_up_names_a_policy_that_matches_nothing(scales, tmp_path):
    path = write_config(tmp_path / "c", ("m", scales, only(7)))
    flags = {"model_config_file": path, "file_system_poll_wait_seconds": 0}
    with pytest.raises(ModelError, match=r"\[1, 2, 3\].*\[7\]"), serving(**flags):
        pass


@contextlib.contextmanager
def quick_collections():
    """Leaves what the other tests have built out of each collection, as the command does."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@pytest.mark.slow
@pytest.mark.parametrize("batching", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_memory_levels_off_over_200_reloads(tmp_path, batching):
    weight, constant = tf.Variable(tf.ones([2**18])), np.arange(2**16, dtype=np.float32)
    answer = signature(
        lambda x: {"y": tf.gather(weight, x) + tf.gather(constant, x)}, x=spec([None], "int32")
    )
    folder = save_signatures(tmp_path / "0", answer, weight=weight)
    options = ServerOptions(model_base_path=str(tmp_path), enable_batching=batching)
    models, process, used = Service(options).models, psutil.Process(), []
    with quick_collections():
        for version in range(1, 201):
            folder = folder.rename(tmp_path / str(version))
            assert not models.update(read_models(options))
            endpoint = models.find(ModelSpec("default", version))[1].endpoints["serving_default"]
            assert endpoint({"x": np.int32([version])})["y"] == version + 1
            used.append((process.memory_info().rss, process.num_threads()))
    memory, threads = np.median(used[-20:], axis=0) - np.median(used[80:100], axis=0)
    # Keeping the last 100 would take over 125 MB.
    assert memory < 15e6
    assert threads <= 2
