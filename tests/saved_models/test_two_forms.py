"""A default model that holds plain ops and an XLA form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from jax2tf.saved_models.retarget import retarget
from jax2tf.saved_models.store.inspect import inspect
from jax2tf.saved_models.verify.replay import verify
from tests.support import cpp_loader
from tests.support.saving import ROWS, assert_same, floats, names, nodes

PARAMS = {"rate": np.float32([0.01, 0.02, 0.03, 0.04])}
FLAG = "--xla_cpu_compilation_enabled=true"


def drift(params, x):
    """A loop of small ops. Its Sin op shows that plain ops have run."""
    return jax.lax.fori_loop(0, 100, lambda _, x: x + params["rate"] * jnp.sin(x), x)


def want(x):
    return jax.jit(drift)(PARAMS, x)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("forms") / "drift"
    return jax2tf.save(path, drift, [ROWS], PARAMS, examples=[floats(5, 4)])


@pytest.fixture(scope="module")
def model(report):
    return tf.saved_model.load(report.path)


def answered_by(path, sizes, **options):
    """Which form answers each batch size in the C++ loader. It checks the values too."""
    requests = [(path, "serving_default", {"x": floats(rows, 4)}) for rows in sizes]
    forms = []
    for rows, (answer, ops) in zip(sizes, cpp_loader.run_traced(requests, **options)):
        assert not isinstance(answer, cpp_loader.LoaderError), str(answer)
        assert_same(answer, want(floats(rows, 4)))
        forms.append("plain" if "Sin" in ops else "xla")
    return forms


def test_the_cpp_loader_takes_the_form_that_it_can_run(report):
    sizes = [1, 5, 3, 2500, 0]
    assert answered_by(report.path, sizes, xla=True) == ["xla"] * 4 + ["plain"]
    assert answered_by(report.path, sizes, xla=False) == ["plain"] * 5


def test_one_copy_of_the_weights_and_of_the_module(report, model):
    assert [node.op for node in nodes(report.path)].count("XlaCallModule") == 1
    assert list(report.weights) == names(model.variables) == ["rate"]


def test_the_report_says_what_xla_serves_without_needing_it(report):
    form = report.signatures["serving_default"].xla_form
    assert [list(shape.values()) for shape in form.shapes[:2]] == [[5], [1]]
    assert (report.backend, report.min_tf_version, report.warnings) == ("auto", "2.18", [])
    assert not report.needs_xla
    assert FLAG in report.commands["docker"]
    assert "at an estimated" in str(report)
    assert str(inspect(report.path)) == str(report)
    assert "both with XLA and as plain ops" in str(verify(report.path))


@pytest.mark.parametrize("rows", [1, 3, 5, 2500])
def test_values_in_python(model, rows):
    assert model.xla_works.read_value()
    assert_same(model(floats(rows, 4)), want(floats(rows, 4)))


def test_each_loaded_copy_has_its_own_switch(report, model):
    other = tf.saved_model.load(report.path)
    other.xla_works.assign(False)
    assert model.xla_works.read_value() and not other.xla_works.read_value()
    assert_same(other(floats(5, 4)), want(floats(5, 4)))


def test_a_wrong_shape_is_refused_by_name(report):
    shapes = [(1, 3), (4,), (1, 4, 1), ()]
    requests = [(report.path, "serving_default", {"x": np.ones(shape)}) for shape in shapes]
    for error in cpp_loader.run_all(requests, xla=True):
        assert "but the model expects (batch, 4)" in str(error)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_in_tensorflow(model, compiled):
    @tf.function(jit_compile=compiled, autograph=False)
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        return y, tape.gradient(y, x)

    x = floats(5, 4)
    assert_same(run(tf.constant(x)), (want(x), jax.grad(lambda x: want(x).sum())(x)), 1e-4)


def test_jit_compile_takes_only_the_plain_ops(model):
    """The XLA form is for CPUs, so it must not reach the compiler of another device."""
    function = tf.function(model.__call__, jit_compile=True, autograph=False)
    hlo = function.experimental_get_compiler_ir(tf.ones([5, 4]))(stage="hlo")
    assert hlo.count(" sine(") == 1


def test_jax_transforms_the_loaded_model(report):
    model, x = jax2tf.load(report.path), floats(5, 4)
    assert_same((model(x), jax.jit(lambda x: model(x))(x)), (want(x), want(x)))
    assert list(model.state) == ["rate"]
    slope = lambda fn: jax.grad(lambda x: fn(x).sum())
    assert_same(slope(model)(x), slope(want)(x), 1e-4)
    assert_same(jax.jit(slope(model))(x), slope(want)(x), 1e-4)
    assert_same(jax.vmap(model)(floats(2, 5, 4)), want(floats(2, 5, 4)))


def test_saved_again_by_tensorflow(model, tmp_path):
    tf.saved_model.save(model, tmp_path, dict(model.signatures))
    assert not inspect(tmp_path).needs_xla
    assert answered_by(tmp_path, [5], xla=False) == ["plain"]
    assert answered_by(tmp_path, [5], xla=True) == ["xla"]


def test_retargeted(report, tmp_path):
    assert retarget(report.path, tmp_path / "old", min_tf_version="2.15").modules == 1
    assert verify(tmp_path / "old").xla_runs


def test_loaded_under_a_distribution_strategy(report):
    strategy, x = tf.distribute.MirroredStrategy(["CPU:0"]), floats(5, 4)
    with strategy.scope():
        model = tf.saved_model.load(report.path)
    assert_same(strategy.run(model, [x]), want(x))
