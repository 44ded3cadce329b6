"""Versions with more than one form replace each other under load."""

import collections
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import tensorflow as tf

from jax2tf.saved_models.runtime import lite_pool
from tests.saved_models.serving.test_fastest import ROWS, WEIGHTS, engines, model, save_with
from tests.support.arrays import normal
from tests.support.serving import publish, request, serving, wait_for

LAST = 21


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["XLA", "LiteRT"])
def test_20_versions_under_32_clients_lose_no_request(tmp_path, monkeypatch, engine):
    # Versions take turns with two sets of weights. One row goes to `engine`, and two to plain ops.
    weights, inputs = [WEIGHTS, -WEIGHTS], [normal(1, 4), normal(2, 4)]
    winners = {1: engine, 2: "plain ops"}
    for parity, own in enumerate(weights):
        path = tmp_path / f"source{parity}"
        report = save_with(winners.get, path, model, [ROWS], own, examples=inputs)
        assert engines(report) == winners
        assert engine != "XLA" or report.signatures["serving_default"].xla_form
    expected = [[np.asarray(jax.jit(model)(own, x)["y"]) for x in inputs] for own in weights]
    base, done, answered = tmp_path / "base", threading.Event(), collections.Counter()
    publish(tmp_path / "source1", base, 1)
    lite_pools, run = set(), lite_pool.Pool.run

    def recorded(pool, *arguments):
        lite_pools.add(pool)
        return run(pool, *arguments)

    monkeypatch.setattr(lite_pool.Pool, "run", recorded)

    def keep_asking(client, index):
        which = index % 2
        x, stub = inputs[which], client.prediction
        while not done.wait(0.25):
            if index < 16:
                reply = stub.Predict(request(x=x), 120)
                version, y = reply.model_spec.version.value, tf.make_ndarray(reply.outputs["y"])
                assert np.allclose(y, expected[version % 2][which], atol=1e-5)
                answered[version, which] += 1
            else:
                status, reply = client.post({"inputs": x.tolist()})
                assert status == 200, reply
                y = reply["outputs"]["y"]
                assert any(np.allclose(y, want[which], atol=1e-5) for want in expected)

    with serving(base) as client, ThreadPoolExecutor(32) as pool:
        clients = [pool.submit(keep_asking, client, index) for index in range(32)]
        try:
            for version in range(1, LAST + 1):
                if version > 1:
                    publish(tmp_path / f"source{version % 2}", base, version)
                wait_for(lambda v=version: answered[v, 0] and answered[v, 1])
        finally:
            done.set()
            for future in clients:
                future.result()
    assert len(lite_pools) == (LAST if engine == "LiteRT" else 0)
