"""Every runtime's engine keeps to the same protocol."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from jax2tf.saved_models.runtime.engine import EngineError
from jax2tf.saved_models.runtime.iree import IreeEngine
from jax2tf.saved_models.runtime.litert import LiteRtEngine
from jax2tf.saved_models.runtime.session import SessionEngine
from tests.support.arrays import normal

SPECS = [tf.TensorSpec([None, 4])] * 2


def fn(x, offset):
    return {"y": jnp.tanh(x) - offset, "total": x.sum(1)}


def session(path):
    return SessionEngine(jax2tf.save(path, fn, SPECS).path)


def litert(path):
    return LiteRtEngine(jax2tf.save_tflite(path, fn, SPECS).path.read_bytes())


def iree(path):
    report = jax2tf.save_iree(path, fn, SPECS)
    return IreeEngine(list(report.inputs), list(report.outputs), path.read_bytes())


@pytest.fixture(scope="module", params=[session, litert, iree])
def engine(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("engine") / "model")


def test_concurrent_calls_keep_their_own_answers(engine):
    requests = [{"offset": normal(n, 4) + n, "x": n * normal(n, 4)} for n in (1, 2, 7)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(engine, ["serving_default"] * 120, requests * 40))
    for request, answer in zip(requests * 40, answers, strict=True):
        for name, want in jax.jit(fn)(**request).items():
            np.testing.assert_allclose(answer[name], want, 1e-5, 1e-5)


def test_a_failure_is_an_engine_error_and_leaves_the_engine_working(engine):
    with pytest.raises(EngineError):
        engine("serving_default", {"x": normal(2, 4), "offset": normal(2, 3)})
    zeros = np.zeros((1, 4), np.float32)
    assert engine("serving_default", {"x": zeros, "offset": zeros})["total"] == [0]
