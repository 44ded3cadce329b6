"""A TFLite file's signatures share their state, which advances as in JAX and can be reset."""

import dataclasses
import functools
import os
import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from jax2tf import Signature
from jax2tf.primitives.rules import RULES
from tests.support.arrays import normal
from tests.support.lite import batch, signatures
from tests.support.stateful import Stateful

KEY = jax.random.key(0)
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def test_signatures_share_state_until_it_is_reset(tmp_path):
    start, x = np.float32([1, 2]), np.float32([[3, 5]])
    total, calls = jax.new_ref(jnp.array(start)), jax.new_ref(jnp.int32(0))

    def add(x, weights):
        total[...] += (x * weights[:, None]).sum(0)
        calls[...] += 1
        return {"total": total[...]}

    entries = {
        "scale": Signature(lambda x: {"y": x * total[...], "calls": calls[...]}, [batch(2)]),
        "add": Signature(add, [batch(2), batch()]),
    }
    report = jax2tf.save_tflite(tmp_path / "m.tflite", entries)
    assert list(report.signatures["add"].inputs) == ["x", "weights"]
    assert sorted(report.state) == ["calls", "total"]
    assert "Signature add" in str(report)
    model = signatures(report.path)
    for _ in range(2):
        assert_close(model["scale"](x=x)["y"], x * start)
        for count in (1, 2, 3):
            assert_close(model["add"](x=x, weights=np.float32([1]))["total"], start + count * x[0])
        with pytest.raises(RuntimeError, match="GATHER"):
            model["add"](x=x, weights=np.float32([1, 1]))  # which changes nothing
        answer = model["scale"](x=x)
        assert_close(answer["y"], x * (start + 3 * x))
        assert answer["calls"] == 3
        assert model["reset"]() == {}
    assert_close(total[...], start)


def test_training_changes_the_weights_that_inference_reads(tmp_path):
    start = normal(64, 48) / 8
    weights, x, y = jax.new_ref(jnp.array(start)), normal(5, 64), normal(5, 48)
    predict = lambda w, x: jnp.tanh(x @ w)
    gradient = jax.grad(lambda w, x, y: jnp.square(predict(w, x) - y).mean())

    def train(x, y):
        weights[...] -= gradient(weights[...], x, y)
        return {"norm": jnp.square(weights[...]).sum()}

    entries = {
        "train": Signature(train, [batch(64), batch(48)]),
        "infer": Signature(lambda x: {"y": predict(weights[...], x)}, [batch(64)]),
    }
    report = jax2tf.save_tflite(tmp_path / "m.tflite", entries)
    assert report.size < 1.8 * start.nbytes
    model, want = signatures(report.path), start
    for _ in range(3):
        assert_close(model["infer"](x=x)["y"], predict(want, x))
        model["train"](x=x, y=y)
        want = want - gradient(want, x, y)


def test_an_empty_cache_takes_no_room_and_a_reset_of_ones_own_is_kept(tmp_path):
    cache, seen = jax.new_ref(jnp.zeros((1000, 100))), jax.new_ref(jnp.zeros(1000, bool))

    def store(row, place):
        cache[place], seen[place] = row, True
        return {"sum": cache[...].sum(0), "count": seen[...].sum()}

    def reset():
        cache[...] = cache[...] / 2
        return {"sum": cache[...].sum(0)}

    inputs = [tf.TensorSpec([100]), tf.TensorSpec([], tf.int32)]
    entries = {"store": Signature(store, inputs), "reset": Signature(reset, [])}
    report = jax2tf.save_tflite(tmp_path / "m.tflite", entries)
    assert report.size < 30_000
    model, row = signatures(report.path), normal(100)
    for count, place in enumerate((7, 999), 1):
        answer = model["store"](row=row, place=np.array(place, np.int32))
        assert_close(answer["sum"], count * row)
        assert answer["count"] == count
    assert_close(model["reset"]()["sum"], row)


def test_a_wrong_update_is_found_with_one_example(tmp_path, monkeypatch):
    last = jax.new_ref(jnp.zeros(2))

    def delay(x):
        return jax.ref.swap(last, ..., jnp.sin(x))

    monkeypatch.setitem(RULES, "sin", dataclasses.replace(RULES["tanh"]))
    with pytest.raises(jax2tf.VerificationError, match="differs from JAX"):
        jax2tf.save_tflite(tmp_path / "m", delay, [tf.TensorSpec([2])], examples=[normal(2)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantize", "limit"), [(None, 1e-5), ("float16", 5e-3), ("dynamic", 0.05), ("int8", 0.1)]
)
def test_a_streaming_recurrent_net(tmp_path, quantize, limit):
    cell, frames = nn.GRUCell(64), normal(3, 1, 6, 64)
    start = jnp.zeros((1, 64))
    params, hidden = cell.init(KEY, start, start), jax.new_ref(start)

    def advance(params, carry, chunk):
        carry, outputs = jax.lax.scan(
            functools.partial(cell.apply, params), carry, chunk.swapaxes(0, 1)
        )
        return carry, outputs[-1]

    def stream(params, chunk):
        hidden[...], y = advance(params, hidden[...], chunk)
        return y

    inputs, examples = [tf.TensorSpec([1, None, 64])], list(frames)
    report = jax2tf.save_tflite(tmp_path / "m.tflite", stream, inputs, params, quantize, examples)
    if quantize:
        assert report.size < 0.7 * sum(array.nbytes for array in jax.tree.leaves(params))
    model, carry = signatures(report.path), start
    for length in (1, 4, 1):
        carry, want = advance(params, carry, frames[0, :, :length])
        got = model["serving_default"](chunk=frames[0, :, :length])["output_0"]
        np.testing.assert_allclose(got, want, atol=limit)


@pytest.mark.slow
def test_the_cache_of_linen_attention(tmp_path):
    net, x = nn.MultiHeadDotProductAttention(2, decode=True), normal(1, 6, 64)
    variables = net.init(KEY, x)
    step = lambda variables, x: net.apply(variables, x, mutable=["cache"])
    report = jax2tf.save_tflite(tmp_path / "m", step, [tf.TensorSpec([1, 1, 64])], variables)
    run = signatures(report.path)["serving_default"]
    for token in np.split(x, 6, axis=1):
        want, state = step(variables, token)
        variables |= state
        assert_close(run(x=token)["output_0"], want)


@pytest.mark.slow
def test_equinox_statistics_and_dropout_advance(tmp_path):
    net, state = eqx.nn.make_with_state(Stateful)()
    report = jax2tf.save_tflite(tmp_path / "m.tflite", net, [tf.TensorSpec([5, 4])], state)
    run = signatures(report.path)["serving_default"]
    call = jax.vmap(functools.partial(net, key=KEY), (0, None), (0, None), "rows")
    masks = []
    for x in normal(2, 5, 4):
        got, (want, state) = run(x=x), call(x, state)
        assert_close(got["normal"], want["normal"])
        masks.append(got["dropped"] == 0)
    assert (masks[0] != masks[1]).any()


@pytest.mark.slow
def test_nnx_statistics_and_dropout_advance(tmp_path, nnx):
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
    net = nnx.Sequential(*layers)
    entries = {"train": lambda x: net(x), "mean": Signature(lambda: net.layers[1].mean[...], [])}
    model = signatures(jax2tf.save_tflite(tmp_path / "m.tflite", entries, [batch(4)]).path)
    for x in normal(2, 5, 4):
        assert_close(model["train"](x=x)["output_0"], net(x))
        assert_close(model["mean"]()["output_0"], net.layers[1].mean[...])


@pytest.mark.slow
def test_the_complex_state_of_a_linear_recurrence(tmp_path):
    decay = np.exp(-0.1 + 1j * normal(8)).astype(np.complex64)
    hidden, want = jax.new_ref(jnp.zeros(8, jnp.complex64)), 0

    def step(x):
        hidden[...] = decay * hidden[...] + x
        return hidden[...].real

    report = jax2tf.save_tflite(tmp_path / "m.tflite", step, [tf.TensorSpec([8])])
    run = signatures(report.path)["serving_default"]
    for x in normal(3, 8):
        want = decay * want + x
        assert_close(run(x=x)["output_0"], want.real)


KERAS = """
import sys
import keras, numpy as np, tensorflow as tf, jax2tf
from ai_edge_litert.interpreter import Interpreter

net = keras.Sequential([keras.Input([3, 4], batch_size=1), keras.layers.LSTM(32, stateful=True)])
jax2tf.save_tflite(sys.argv[1], net, [tf.TensorSpec([1, 3, 4], name="x")])
run = Interpreter(sys.argv[1]).get_signature_runner("serving_default")
x = np.ones((1, 3, 4), "float32")
answers = [run(x=x)["output_0"] for _ in range(3)]
np.testing.assert_allclose(answers, [net(x) for _ in range(3)], atol=1e-5)
assert not np.allclose(answers[0], answers[1])
"""


@pytest.mark.slow
def test_a_stateful_keras_layer(tmp_path):
    """Keras chooses its back end once in a process."""
    env = os.environ | {"KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, "-c", KERAS, tmp_path / "m.tflite"], env=env, check=True)
