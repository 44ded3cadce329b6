"""What only `save_onnx` does. test_file_ops.py has the ops that it shares with TFLite."""

import dataclasses
import inspect
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from jax import lax

import jax2tf
from examples import hub, imagenet, minilm, mobilenet
from jax2tf.primitives.rules import RULES
from tests.support.arrays import normal
from tests.support.sampling import slow
from tests.support.targets import Exported, assert_like_jax

ROWS = tf.TensorSpec([None, 4])


def test_softplus_and_top_k(tmp_path):
    fn, x = lambda x: lax.top_k(jax.nn.softplus(x @ normal(4, 9)), 3), normal(5, 4)
    assert_like_jax(Exported("onnx", tmp_path, fn, [ROWS]), fn, x)


def test_names_sizes_and_report(tmp_path):
    def fn(order, off, unused):
        return {"total": order["price"].sum(1) - off, "same": off, "twice": jnp.tile(off, 2)}

    inputs = [{"price": tf.TensorSpec([None, None])}, tf.TensorSpec([]), ROWS]
    shapes = ["orders, items", None, "orders, 4"]
    report = jax2tf.save_onnx(tmp_path / "m.onnx", fn, inputs, polymorphic_shapes=shapes)
    onnx.checker.check_model(report.path, full_check=True)
    session = onnxruntime.InferenceSession(report.path)
    assert {x.name: x.shape for x in session.get_inputs()} == {
        "order_price": ["orders", "items"],
        "off": [],
        "unused": ["orders", 4],
    }
    outputs = {x.name: x.shape for x in session.get_outputs()}
    assert outputs == {"same": [], "total": ["orders"], "twice": [2]}
    assert report.ops["Sub"] == 1 and report.size == report.path.stat().st_size
    assert __file__.encode() not in report.path.read_bytes()


def test_sizes_that_do_not_fit_are_refused(tmp_path):
    table, sizes = jnp.asarray(normal(8)), {"polymorphic_shapes": ["n", "n"]}
    fn = lambda a, b: {"sum": a * table[: a.shape[0]] + b, "any": (a > 0).any()}
    inputs = [tf.TensorSpec([None])] * 2
    jax2tf.save_onnx(tmp_path / "m", fn, inputs, **sizes, polymorphic_constraints=["n <= 8"])
    session = onnxruntime.InferenceSession(tmp_path / "m")
    for n in (0, 8):
        a, b = normal(n), normal(n, seed=1)
        got = session.run(["sum", "any"], {"a": a, "b": b})
        np.testing.assert_allclose(got[0], fn(a, b)["sum"], atol=1e-6, strict=True)
        assert got[1] == fn(a, b)["any"]
    for name, lengths in itertools.product(("sum", "any"), [(3, 1), (9, 9)]):
        with pytest.raises(Exception, match="input_sizes_must_fit"):
            session.run([name], dict(zip("ab", map(normal, lengths))))


def test_integers_stay_exact(tmp_path):
    """tf2onnx would compare and sort them as floats, and ONNX Runtime would saturate sums."""
    x = np.int32([2**30 + 1, 2**30, 2**30 + 3, -(2**31), 2**31 - 1, -9])
    fn = lambda x: (jnp.sort(x), x < 2**30 + 1, x.argmin(), x % 7, x >> 3, x.sum(), x.prod())
    assert_like_jax(Exported("onnx", tmp_path, fn, [tf.TensorSpec([6], tf.int32)]), fn, x)


def backwards(x):
    return lax.scan(lambda total, row: (total / 2 + row, total), x[0] * 0, x, reverse=True)


def backwards_in_a_rule(x):
    lower, upper = x[:, 0].at[0].set(0), x[:, 1].at[-1].set(0)
    return lax.linalg.tridiagonal_solve(lower, x[:, 2] + 9, upper, x)


def scatters(x):
    rows, table = (3 * x[:, 0]).astype(int), jnp.ones((3, 4))  # some repeat or are out of range
    return table.at[rows].add(x), table.at[rows].max(x), table.at[rows].mul(x)


def random_numbers(x):
    key = jax.random.key(lax.bitcast_convert_type(x, np.int32).max())
    return jax.random.normal(key, x.shape), jax.random.randint(key, x.shape, 0, 9)


def dilated(x):
    lines = x.T[None]
    return lax.conv_general_dilated(lines, normal(2, 4, 3), [1], "SAME", rhs_dilation=[2])


@pytest.mark.parametrize(
    "fn", [backwards, *map(slow, (backwards_in_a_rule, scatters, random_numbers, dilated))]
)
def test_what_tf2onnx_would_get_wrong_or_lacks(tmp_path, fn):
    assert_like_jax(Exported("onnx", tmp_path, fn, [ROWS]), fn, normal(11, 4))


def no_rule(x):
    return lax.zeta(x.astype(float), 2.0)


def no_translation(x):
    return lax.fori_loop(0, 3, lambda _, x: lax.population_count(x), x)


def no_kernel(x):
    return jnp.sin(x.astype(float)) + 1


@pytest.mark.parametrize("fn", [no_rule, no_translation, no_kernel])
def test_what_cannot_convert_names_its_line_and_keeps_the_old_file(tmp_path, monkeypatch, fn):
    in_double = lambda ctx, x: tf.cast(tf.tan(tf.cast(x, tf.float64)), x.dtype)
    monkeypatch.setitem(RULES, "sin", dataclasses.replace(RULES["sin"], function=in_double))
    path = tmp_path / "m.onnx"
    path.write_text("old")
    with pytest.raises(jax2tf.ConversionError, match="do not work in ONNX") as raised:
        jax2tf.save_onnx(path, fn, [tf.TensorSpec([3], tf.int32)])
    assert f"{__file__}:{inspect.getsourcelines(fn)[1] + 1}" in str(raised.value)
    assert len(str(raised.value)) < 600
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_wrong_conversion_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, "sin", RULES["tanh"])
    with pytest.raises(jax2tf.VerificationError, match="differs from JAX"):
        jax2tf.save_onnx(tmp_path / "m.onnx", lambda x: jnp.sin(x), [ROWS])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: {"x": x + 1}, "'x' names both an input and an output"),
        (lambda x: x * 1j, "output 'output_0' is complex64"),
        (lambda x: x.astype(jnp.bfloat16), "output 'output_0' is bfloat16"),
    ],
)
def test_interfaces_that_onnx_cannot_have(tmp_path, fn, message):
    with pytest.raises(jax2tf.ConversionError, match=message):
        jax2tf.save_onnx(tmp_path / "m.onnx", fn, [ROWS])


def test_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(ImportError, match="'onnx' extra"):
        jax2tf.save_onnx(tmp_path / "m.onnx", jnp.sin, [ROWS])


@pytest.mark.slow
def test_minilm_takes_any_batch_and_length(tmp_path):
    params = hub.weights(minilm.MODEL)
    sizes = {"polymorphic_shapes": "batch, length", "polymorphic_constraints": minilm.CONSTRAINTS}
    exported = Exported("onnx", tmp_path, minilm.minilm, minilm.INPUTS, params=params, **sizes)
    inputs = minilm.tokenize(["A man is eating bread.", "Someone has a meal.", "Hello"] * 2)
    want = jax.jit(minilm.minilm)(params, *inputs)["embedding"]
    np.testing.assert_allclose(exported(*inputs)[0], want, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_mobilenet_takes_any_batch(tmp_path):
    params, spec = hub.weights(mobilenet.MODEL), tf.TensorSpec([None, *[imagenet.SIZE] * 2, 3])
    photos = [imagenet.photo(name) for name in ("coffee.png", "rocket.jpg", "chelsea.png")]
    images = imagenet.decode(tf.constant(photos)).numpy()
    options = {"params": params, "examples": [(images[:1],)]}
    exported = Exported("onnx", tmp_path, mobilenet.mobilenet, [spec], **options)
    want = jax.jit(mobilenet.mobilenet)(params, images)
    np.testing.assert_allclose(exported(images)[0], want, rtol=0, atol=1e-4)
