import dataclasses
import inspect
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from jax import lax

import jax2tf
from jax2tf.primitives.rules import RULES
from tests.support.arrays import normal
from tests.support.lite import batch, runner


def assert_runs_like_jax(path, fn, shape, rows=(2, 7)):
    """On batch sizes that `save_tflite` did not try."""
    run = runner(path)
    (name,) = run.get_input_details()
    for count in rows:
        x = normal(count, *shape)
        got, want = run(**{name: x}), jax.jit(fn)(x)
        want = want if isinstance(want, dict) else {"output_0": want}
        assert got.keys() == want.keys()
        for key, value in want.items():
            assert got[key].dtype == value.dtype
            np.testing.assert_allclose(got[key], value, 1e-4, 1e-5, err_msg=key)


def test_a_variable_batch_mlp_has_one_op_per_layer_and_activation(tmp_path):
    activations = [nn.relu, nn.tanh, nn.gelu, nn.sigmoid, nn.hard_swish, nn.softmax]
    activations += [nn.leaky_relu, nn.elu, nn.log_softmax]
    layers = [layer for activation in activations for layer in (nn.Dense(8), activation)]
    model = nn.Sequential(layers)
    params = jax.tree.map(lambda x: x + 0.1, model.init(jax.random.key(0), normal(1, 4)))
    report = jax2tf.save_tflite(tmp_path / "m.tflite", model, [batch(4)], params)
    assert sum(report.ops.values()) <= len(layers)
    assert report.ops["FULLY_CONNECTED"] == len(activations)
    assert_runs_like_jax(report.path, lambda x: model.apply(params, x), [4])


@pytest.mark.slow
@pytest.mark.parametrize("cell", [nn.OptimizedLSTMCell, nn.GRUCell])
def test_a_recurrent_net_takes_any_batch_and_length(tmp_path, cell):
    model = nn.RNN(cell(6))
    params = model.init(jax.random.key(0), normal(1, 2, 3))
    fn = lambda x: model.apply(params, x)
    path = jax2tf.save_tflite(tmp_path / "m.tflite", fn, [batch(None, 3)]).path
    assert_runs_like_jax(path, fn, [4, 3])
    assert_runs_like_jax(path, fn, [11, 3])


@pytest.mark.slow
def test_sorting_scatters_random_numbers_and_transposed_convolution(tmp_path):
    kernel = normal(3, 3, 2, 4)

    def fn(x):
        rows = x.reshape(x.shape[0], -1)
        key = jax.random.key(7)
        best, places = lax.top_k(rows, 3)
        return {
            "sorted": jnp.sort(rows),
            "order": jnp.argsort(rows),
            "best": best,
            "bins": jnp.searchsorted(np.float32([-1, 0, 0.5, 2]), rows),
            "argmax": rows.argmax(1),
            "taken": jnp.take_along_axis(rows, places, axis=1)[:, ::2],
            "scattered": jnp.zeros(32).at[places].add(best),
            "normal": jax.random.normal(key, rows.shape),
            "integers": jax.random.randint(key, rows.shape, 0, 10),
            "sampled": jax.random.categorical(key, rows),
            "upsampled": lax.conv_transpose(x, kernel, (2, 2), "SAME"),
        }

    report = jax2tf.save_tflite(tmp_path / "m.tflite", fn, [batch(4, 4, 2)])
    assert_runs_like_jax(report.path, fn, [4, 4, 2])


def test_near_misses_of_builtin_activations(tmp_path):
    def fn(x):
        return {
            "scaled": nn.elu(x, 0.5),
            "shifted": jnp.where(x > 1, x, jnp.expm1(x)),
            "other": jnp.where(x > 0, x, jnp.expm1(2 * x)),
            "columns": nn.log_softmax(x, axis=1),
            "rows": nn.log_softmax(x),
        }

    assert_runs_like_jax(jax2tf.save_tflite(tmp_path / "m", fn, [batch(4, 4)]).path, fn, [4, 4])


def test_a_boolean_as_an_index_or_a_number(tmp_path):
    def fn(x):
        return {
            "rows": jnp.asarray(normal(2, 3))[(x > 0).astype(int)],
            "least": jnp.minimum((x > 0).astype(float), 0) + x,
            "ordered": ((x > 0) < np.False_) | ((x > 0) > (x > 1)),
        }

    assert_runs_like_jax(jax2tf.save_tflite(tmp_path / "m", fn, [batch(4)]).path, fn, [4])


def test_infinite_constants_stay_infinite(tmp_path):
    fn = lambda x: jnp.where(x == -jnp.inf, 0, x)
    path = jax2tf.save_tflite(tmp_path / "m.tflite", fn, [batch()]).path
    assert runner(path)(x=np.float32([-np.inf, 2]))["output_0"].tolist() == [0, 2]


def test_names_report_and_paths(tmp_path):
    def total(order, discount):
        return {"total": order["price"] * order["count"] - discount, "same": discount}

    inputs = [{"price": batch(), "count": batch(dtype=tf.int32)}, tf.TensorSpec([], name="off")]
    path = tmp_path / "new földer" / "a model.tflite"
    report = jax2tf.save_tflite(str(path), total, inputs)
    answer = runner(path)(
        order_price=np.float32([2, 3]), order_count=np.int32([4, 5]), off=np.array(1, "f")
    )
    assert (answer["total"].tolist(), answer["same"]) == ([7, 14], 1)
    assert list(report.inputs) == ["order_count", "order_price", "off"]
    assert (report.path, report.size) == (path, path.stat().st_size)
    assert "output  total: float32[None]" in str(report)
    assert list(path.parent.iterdir()) == [path]
    assert __file__.encode() not in path.read_bytes()


@pytest.mark.parametrize("quantize", [None, "float16"])
def test_a_wrong_conversion_is_not_written(tmp_path, monkeypatch, quantize):
    monkeypatch.setitem(RULES, "sin", RULES["tanh"])
    with pytest.raises(jax2tf.VerificationError, match="differs from JAX"):
        jax2tf.save_tflite(tmp_path / "m.tflite", lambda x: jnp.sin(x), [batch(4)], None, quantize)
    assert not list(tmp_path.iterdir())


def no_rule(x):
    return lax.zeta(x.astype(float), 2.0)


def no_builtin(x):
    return lax.population_count(x) + 1


def no_builtin_in_a_loop(x):
    return lax.fori_loop(0, 3, lambda _, x: lax.population_count(x), x)


def no_builtin_at_the_output(x):
    return lax.population_count(x.astype(jnp.uint8))


def no_kernel(x):
    return jnp.arctan(x * 1j).real


@pytest.mark.parametrize(
    "fn", [no_rule, no_builtin, no_builtin_in_a_loop, no_builtin_at_the_output, no_kernel]
)
def test_what_cannot_convert_gets_a_short_error_with_its_line(tmp_path, fn):
    with pytest.raises(jax2tf.ConversionError) as raised:
        jax2tf.save_tflite(tmp_path / "m.tflite", fn, [tf.TensorSpec([3, 3], tf.int32)])
    assert f"{__file__}:{inspect.getsourcelines(fn)[1] + 1}" in str(raised.value)
    assert len(str(raised.value)) < 600


def out_of_range(ctx, x):
    return tf.gather(x, tf.cast(x, tf.int32) + 1000)


def list_of_unknown_rows(ctx, x):
    empty = tf.TensorArray(x.dtype, size=1, infer_shape=False)
    step = lambda i, rows: (i + 1, rows.write(i, x))
    _, rows = tf.while_loop(lambda i, _: i < 1, step, (0, empty))
    return tf.reshape(rows.stack(), [-1])


@pytest.mark.parametrize(
    ("rule", "cause"), [(out_of_range, "LiteRT fails"), (list_of_unknown_rows, "TensorList")]
)
def test_a_failure_in_the_converter_or_in_litert_names_the_line(tmp_path, monkeypatch, rule, cause):
    def fn(x):
        return jnp.sin(x) + 1

    monkeypatch.setitem(RULES, "sin", dataclasses.replace(RULES["sin"], function=rule))
    with pytest.raises(jax2tf.ConversionError, match=cause) as raised:
        jax2tf.save_tflite(tmp_path / "m.tflite", fn, [batch()])
    assert f"sin at {__file__}:{inspect.getsourcelines(fn)[1] + 1}" in str(raised.value)
    assert len(str(raised.value)) < 600


def test_tensorflow_code_and_narrowed_inputs_are_refused(tmp_path):
    path = tmp_path / "m.tflite"
    with pytest.raises(jax2tf.ConversionError, match="'f' has preprocess or postprocess"):
        jax2tf.save_tflite(path, {"f": jax2tf.Signature(jnp.sin, [batch()], preprocess=tf.abs)})
    scale = tf.Variable(2.0)
    with pytest.raises(jax2tf.ConversionError, match="TensorFlow's variables"):
        jax2tf.save_tflite(path, jax2tf.call_tf(lambda x: x * scale), [tf.TensorSpec([4])])
    with pytest.raises(jax2tf.ConversionError, match="'x' is int64, but JAX computes in int32"):
        jax2tf.save_tflite(path, lambda x: x + 1, [batch(dtype=tf.int64)])


def test_bad_arguments(tmp_path, monkeypatch):
    save = lambda path, **options: jax2tf.save_tflite(path, jnp.sin, [batch()], **options)
    with pytest.raises(jax2tf.ModelError, match="is a folder"):
        save(tmp_path)
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(ImportError, match="'tflite' extra"):
        save(tmp_path / "m.tflite")


def test_a_normalization_keeps_its_own_epsilon(tmp_path):
    fn = lambda x: {"y": x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)}
    jax2tf.save_tflite(tmp_path / "model", fn, [tf.TensorSpec([1, 4])])
    short = np.float32([[1e-8, 0, 2e-8, 0]])
    run = Interpreter(str(tmp_path / "model")).get_signature_runner()
    np.testing.assert_allclose(run(x=short)["y"], jax.jit(fn)(short)["y"], 1e-5)


def test_sizes_that_do_not_fit_fail_in_litert(tmp_path):
    fn = lambda x, y, pairs: x.sum() + y.sum() + pairs.sum()
    report = jax2tf.save_tflite(
        tmp_path / "m.tflite",
        fn,
        [batch()] * 3,
        polymorphic_shapes=["n", "n", "2 * m"],
        polymorphic_constraints=["n <= 4"],
    )
    run = runner(report.path)
    call = lambda *sizes: run(**{k: np.ones(n, "f") for k, n in zip(report.inputs, sizes)})
    for wrong in [(5, 5, 2), (3, 1, 2), (3, 3, 5)]:
        with pytest.raises(RuntimeError, match="gather index out of bounds"):
            call(*wrong)
        assert call(4, 4, 6) == {"output_0": 14}
