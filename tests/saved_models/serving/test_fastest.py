"""`backend="fastest"`, from `save` to the server. The timings are dictated, never measured."""

import gc
import json
import logging
import shutil
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from jax2tf.saved_models.fastest import contest
from jax2tf.saved_models.retarget import retarget
from jax2tf.saved_models.runtime import lite_pool
from jax2tf.saved_models.runtime.session import SessionEngine
from jax2tf.saved_models.runtime.timing import time_model
from jax2tf.saved_models.store.engines import LITE_FILE
from jax2tf.saved_models.store.inspect import inspect
from jax2tf.saved_models.verify.replay import verify
from tests.support.arrays import normal
from tests.support.serving import failure, publish, serving, wait_for

ROWS = tf.TensorSpec([None, 4])
WEIGHTS = normal(4, 3)
# By batch size. 3 rows are not declared.
WINNERS = {1: "LiteRT on one thread", 2: "LiteRT", 4: "XLA", 8: "plain ops"}


def model(weights, x):
    return {"y": jax.nn.relu(jnp.log(x + 9) @ weights), "best": jnp.argmax(x, 1)}


def save_with(winners, path, *args, **options):
    """Saves as if `winners(rows)` were twice as fast as each other engine."""

    def in_turns(calls):
        rows = len(next(iter(next(iter(calls.values())).args[1].values())))
        return {name: 1.0 if name == winners(rows) else 2.0 for name in calls}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contest, "in_turns", in_turns)
        return jax2tf.save(path, *args, backend="fastest", **options)


def save_lite(path, *args, **options):
    return save_with(lambda rows: "LiteRT", path, *args, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("fastest") / "1"
    save_with(WINNERS.get, path, model, [ROWS], WEIGHTS, batch_buckets=list(WINNERS))
    return path


@pytest.fixture
def copy(saved, tmp_path):
    return publish(saved, tmp_path, 1)


@pytest.fixture
def answered(monkeypatch):
    """The runtime behind each answer."""
    names = []

    def spy(owner, method, name):
        real = getattr(owner, method)

        def call(*args):
            if (outputs := real(*args)) is not None:
                names.append(name)
            return outputs

        monkeypatch.setattr(owner, method, call)

    spy(lite_pool.Pool, "run", "LiteRT")
    spy(SessionEngine, "__call__", "TensorFlow")
    return names


def check(outputs, x, weights=WEIGHTS):
    for name, want in jax.jit(model)(weights, x).items():
        np.testing.assert_allclose(outputs[name], want, 1e-5, 1e-5)


def engines(report, signature="serving_default"):
    return {c.shapes["x"][0]: c.engine for c in report.signatures[signature].choices}


def test_each_shape_keeps_its_winner(saved):
    report = inspect(saved)
    assert engines(report) == WINNERS
    served_by_xla = [
        rows for s in report.signatures["serving_default"].xla_form.shapes for rows in s.values()
    ]
    assert 4 in served_by_xla and 8 not in served_by_xla
    assert "x=[2, 4]: LiteRT (plain ops 2 ms, XLA 2 ms, " in str(report)
    assert json.loads(json.dumps(report.to_json()))["signatures"]["serving_default"]["choices"]
    assert "LiteRT" in str(verify(saved))


def test_the_folder_is_a_normal_saved_model(saved):
    x = normal(2, 4)
    check(tf.saved_model.load(saved).signatures["serving_default"](x=tf.constant(x)), x)


def test_litert_answers_its_shapes_unless_a_value_is_not_finite(saved, answered):
    x = normal(2, 4)
    requests = [(normal(rows, 4), "LiteRT" if rows < 3 else "TensorFlow") for rows in (1, 2, 3, 4)]
    # The logarithm makes a NaN of the last one.
    requests += [(np.where(x > 0, np.float32(v), x), "TensorFlow") for v in (np.nan, np.inf, -20)]
    with serving(saved.parent) as client:
        for x, runtime in requests:
            answered.clear()
            check(client.predict(x=x), x)
            assert answered == [runtime]
        assert failure(client.predict, x=normal(1, 5))[0] == "INVALID_ARGUMENT"
        answered.clear()
        status, reply = client.post({"inputs": [[1, 2, 3, 4]]})
        check(reply["outputs"], np.float32([[1, 2, 3, 4]]))
        assert (status, answered) == (200, ["LiteRT"])


@pytest.mark.parametrize("batching", [False, True])
def test_concurrent_clients_get_their_own_answers(saved, answered, batching):
    requests = [normal(1 + n % 3, 4) + np.float32(n / 50) for n in range(400)]
    with serving(saved.parent, enable_batching=batching) as client, ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(lambda x: client.predict(x=x), requests))
    for outputs, x in zip(answers, requests):
        check(outputs, x)
    assert "LiteRT" in answered


def test_a_request_waits_for_an_interpreter_or_joins_a_batch(saved, monkeypatch, answered):
    x, entered, release = normal(1, 4), threading.Event(), threading.Event()
    real = lite_pool._Call.__call__

    def held(call, inputs):
        entered.set()
        release.wait(120)
        return real(call, inputs)

    monkeypatch.setattr(lite_pool, "_MAX_INTERPRETERS", 1)
    monkeypatch.setattr(lite_pool._Call, "__call__", held)
    for batching in (False, True):
        entered.clear(), release.clear()
        with (
            serving(saved.parent, enable_batching=batching, rest_api_timeout_in_ms=2000) as client,
            ThreadPoolExecutor(1) as pool,
        ):
            first = pool.submit(client.predict, x=x)
            assert entered.wait(120)
            try:
                if batching:
                    check(client.predict(x=x), x)
                else:
                    assert "timed out" in client.post({"inputs": x.tolist()})[1]["error"]
            finally:
                release.set()
            check(first.result(), x)


def test_a_rollout_switches_weights_and_frees_the_interpreters(copy, monkeypatch):
    pools, add = weakref.WeakSet(), lite_pool.Pool.add
    monkeypatch.setattr(lite_pool.Pool, "add", lambda p, calls: (pools.add(p), add(p, calls)))
    x, stop = normal(1, 4), threading.Event()
    save_lite(copy.parent / "new", model, [ROWS], 2 * WEIGHTS)
    gc.collect()
    pools.clear()

    def ask(client):
        answers = []
        while not stop.wait(0.005):
            answers.append(client.predict(x=x)["y"])
        return answers

    with serving(copy.parent) as client, ThreadPoolExecutor(4) as pool:
        old = [weakref.ref(p) for p in pools]
        asking = [pool.submit(ask, client) for _ in range(4)]
        try:
            publish(copy.parent / "new", copy.parent, 2)
            wait_for(lambda: client.states() == {1: "END", 2: "AVAILABLE"})
            check(client.predict(x=x), x, 2 * WEIGHTS)
        finally:
            stop.set()
        either = [jax.jit(model)(w, x)["y"] for w in (WEIGHTS, 2 * WEIGHTS)]
        for y in (y for future in asking for y in future.result()):
            assert any(np.allclose(y, want, 1e-5, 1e-5) for want in either)
        assert old
        wait_for(lambda: not any(ref() for ref in old))


def truncate(path, monkeypatch):
    (path / LITE_FILE).write_bytes((path / LITE_FILE).read_bytes()[:-9])


def delete(path, monkeypatch):
    (path / LITE_FILE).unlink()


def uninstall(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.compiled_model", None)


@pytest.mark.parametrize("damage", [truncate, delete, uninstall])
def test_without_a_usable_form_tensorflow_serves(copy, damage, monkeypatch, answered, caplog):
    damage(copy, monkeypatch)
    x = normal(1, 4)
    with caplog.at_level(logging.WARNING, "jax2tf"), serving(copy.parent) as client:
        check(client.predict(x=x), x)
    assert "LiteRT" not in answered
    assert sum("without LiteRT" in message for message in caplog.messages) == 1
    if damage is uninstall:
        assert "was not checked" in str(verify(copy))
    else:
        with pytest.raises(jax2tf.ModelError, match=r"jax2tf\.tflite"):
            verify(copy)


def test_a_form_is_not_used_once_tensorflow_has_saved_other_weights(copy):
    loaded = tf.saved_model.load(copy)
    for variable in loaded.variables:
        variable.assign(2 * variable)
    tf.saved_model.save(loaded, copy, loaded.signatures)
    x = normal(1, 4)
    with serving(copy.parent) as client:
        check(client.predict(x=x), x, 2 * WEIGHTS)


def test_tensorflow_answers_when_litert_fails_or_is_off(saved, monkeypatch, answered):
    x = normal(1, 4)
    with serving(saved.parent, enable_litert=False) as client:
        check(client.predict(x=x), x)

    def fail(call, inputs):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(lite_pool._Call, "__call__", fail)
    with serving(saved.parent) as client:
        for _ in range(20):  # more than there are interpreters
            check(client.predict(x=x), x)
    assert "LiteRT" not in answered


def test_bench_and_a_retargeted_copy_use_the_form(saved, tmp_path):
    copy = retarget(saved, tmp_path / "old", min_tf_version="2.16").path
    timings = time_model(copy, None, [1, 3], 0)
    assert [timing.runtime for timing in timings] == ["LiteRT", "TensorFlow"]


def test_the_next_save_removes_our_file_and_keeps_the_users(saved, copy):
    jax2tf.save(copy, jnp.sin, [ROWS], backend="tf")
    assert not (copy / LITE_FILE).exists()
    shutil.copy(saved / LITE_FILE, copy / LITE_FILE)
    jax2tf.save(copy, jnp.cos, [ROWS], backend="tf")
    assert (copy / LITE_FILE).read_bytes() == (saved / LITE_FILE).read_bytes()


def test_a_form_that_differs_from_jax_is_left_out(tmp_path, monkeypatch):
    real = lite_pool._Call.__call__
    off_by_one = lambda *args: {name: y + 1 for name, y in real(*args).items()}
    monkeypatch.setattr(lite_pool._Call, "__call__", off_by_one)
    report = save_lite(tmp_path, lambda x: 2 * x, [ROWS])
    assert engines(report) == {1: "XLA"} and "differs from JAX" in report.reason
    assert not (tmp_path / LITE_FILE).exists()


@pytest.mark.slow
def test_the_report_says_why_litert_does_not_serve(tmp_path):
    count = jax.new_ref(jnp.zeros(()))

    def step(x):
        count[...] += 1
        return x

    signatures = {
        "fine": lambda x: 2 * x,
        "bits": lambda x: jax.lax.population_count(x.astype(jnp.int32)),
        "staged": jax2tf.Signature(lambda x: 2 * x, postprocess=tf.strings.as_string),
        "step": step,
        "reader": lambda x: x + count[...],
        "open": jax2tf.Signature(lambda x: 2 * x, [tf.TensorSpec([None, None])]),
    }
    report = save_lite(tmp_path, signatures, [ROWS])
    assert engines(report, "fine") == {1: "LiteRT"}
    for text in (
        "'bits', since TFLite has no builtin PopulationCount",
        "'staged', since it has preprocess or postprocess",
        "'step', since it has state",
        "'reader', since it has state",
        "'open' declares no shape",
    ):
        assert text in report.reason


def test_without_the_extra_the_real_timer_chooses_between_tensorflows_forms(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    report = jax2tf.save(tmp_path, lambda x: 2 * x, [ROWS], backend="fastest")
    (choice,) = report.signatures["serving_default"].choices
    assert (
        list(choice.milliseconds) == ["plain ops", "XLA"] and choice.engine in choice.milliseconds
    )
    assert "'tflite' extra" in report.reason
