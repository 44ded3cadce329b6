"""A default model that holds plain ops and an XLA form."""

import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from flax import linen as nn

import jax2tf
from jax2tf._base.graphs.walk import all_nodes, reachable_nodes
from jax2tf.saved_models.formats.saved_model import xla_form, xla_shapes
from jax2tf.saved_models.retarget import retarget
from jax2tf.saved_models.store.folder import check_folder
from jax2tf.saved_models.store.inspect import inspect
from jax2tf.saved_models.verify.replay import verify
from tests.support import cpp_loader
from tests.support.saving import ROWS, assert_same, decline, floats, names, nodes

PARAMS = {"rate": np.float32([0.01, 0.02, 0.03, 0.04])}
OLD_PYTHONS = list(filter(None, os.environ.get("JAX2TF_OLD_PYTHONS", "").split(os.pathsep)))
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


@pytest.mark.slow
def test_rows_that_mix_are_not_padded(tmp_path):
    centred = lambda params, x: drift(params, x - x.mean(0))
    report = jax2tf.save(tmp_path, centred, [ROWS], PARAMS, examples=[floats(5, 4)])
    assert not report.signatures["serving_default"].xla_form.pads
    requests = [(tmp_path, "serving_default", {"x": floats(rows, 4)}) for rows in (5, 3)]
    (_, declared), (answer, other) = cpp_loader.run_traced(requests, xla=True)
    assert "Sin" in other - declared
    assert_same(answer, jax.jit(centred)(PARAMS, floats(3, 4)), 1e-4)


def test_state_passes_from_one_form_to_the_other(tmp_path):
    total = jax.new_ref(jnp.zeros(4))

    def accumulate(x):
        total[...] += drift(PARAMS, x).sum(0)
        return total[...]

    assert jax2tf.save(tmp_path, accumulate, [ROWS]).signatures["serving_default"].xla_form
    model, expected = tf.saved_model.load(tmp_path), 0
    for x in (floats(1, 4), floats(3, 4), floats(1, 4, seed=1)):
        expected += want(x).sum(0)
        assert_same(model(x), expected, 1e-4)


def test_a_form_that_cannot_be_lowered_is_left_out(tmp_path, monkeypatch):
    def refuse(*args):
        raise jax2tf.ConversionError("no such op")

    monkeypatch.setattr(xla_form, "Module", refuse)
    report = jax2tf.save(tmp_path, drift, [tf.TensorSpec([1, 4])], PARAMS)
    assert report.backend == "tf"
    assert "has no XLA form, since lowering it failed: no such op" in str(report)


def test_a_form_that_gives_wrong_values_is_left_out(tmp_path, monkeypatch):
    call = xla_form.Module.call
    monkeypatch.setattr(xla_form.Module, "call", lambda *args: [y + 1 for y in call(*args)])
    x = floats(1, 4)
    report = jax2tf.save(tmp_path, drift, [tf.TensorSpec([1, 4])], PARAMS, examples=[x])
    (warning,) = report.warnings
    assert "has no XLA form" in warning
    assert not any(map(str.isdigit, warning))  # JAX's answer to an example is private
    assert_same(tf.saved_model.load(tmp_path)(floats(1, 4)), want(floats(1, 4)))


def test_the_probe_fails_on_a_module_that_cannot_be_read(report, tmp_path):
    path = shutil.copytree(report.path, tmp_path / "model")
    stored = check_folder(path)
    for node in all_nodes(stored.meta_graphs[0].graph_def):
        if node.op == "XlaCallModule":
            node.attr["module"].s = node.attr["module"].s[:100]
    (path / "saved_model.pb").write_bytes(stored.SerializeToString())
    assert answered_by(path, [5], xla=True) == ["plain"]


@pytest.mark.parametrize(
    "sums",
    [
        lambda x: jax.lax.fori_loop(0, 2, lambda _, x: jax.lax.cumsum(x, 1), x),
        lambda x: jax.lax.cumsum(2 * jax.lax.cumsum(x, 1), 1),
    ],
    ids=["in a loop", "several"],
)
def test_regions_become_one_program(tmp_path, monkeypatch, sums):
    decline(monkeypatch, "cumsum")
    fn = lambda x: jnp.sin(sums(x))
    report = jax2tf.save(tmp_path, fn, [ROWS])
    assert report.needs_xla and report.reason.startswith("one XLA program")
    assert {"Sin", "While", "StatelessWhile"}.isdisjoint(
        node.op for node in reachable_nodes(check_folder(tmp_path).meta_graphs[0].graph_def)
    )
    assert_same(tf.saved_model.load(tmp_path)(floats(5, 4)), jax.jit(fn)(floats(5, 4)))


@pytest.mark.parametrize(("fixed", "each_row"), [(1e-4, 1e-8), (1e-3, 1e-4), (3e-5, 1e-2)])
def test_padding_wastes_little_with_few_sizes(fixed, each_row):
    class Program:
        length = 100

        def seconds(self, sizes):
            seconds = fixed + each_row * sizes["b"]
            return 3 * seconds, seconds

    declared = [{"b": 1}, {"b": 7}, {"b": 100}]
    shapes = xla_shapes.choose(Program(), declared, lambda shape: shape != {"b": 7}, "b")
    sizes, padding = [shape["b"] for shape in shapes.compiled], shapes.padding
    assert len(sizes) <= 18
    for rows in range(3000):
        chunk = padding.chunks[np.searchsorted(padding.starts, rows, "right") - 1]
        if rows in (0, 7):
            assert chunk == 0
        else:
            assert chunk in sizes
            assert rows > 1024 or -(-rows // chunk) * chunk < 1.34 * rows + 8


@pytest.mark.parametrize("may_split", [True, False])
def test_a_long_program_is_compiled_for_few_sizes(may_split):
    class Program:
        length = 5000

        def seconds(self, sizes):
            return 1e-2 + 1e-5 * sizes["b"], 1e-5 + 1e-5 * sizes["b"]

    padding = xla_shapes.choose(Program(), [], bool, "b", may_split=may_split).padding
    assert len(padding.added) <= 5
    for rows in range(1, 3000):
        chunk = padding.chunks[np.searchsorted(padding.starts, rows, "right") - 1]
        plain = Program().seconds({"b": rows})[0]
        assert chunk or rows > 100
        assert may_split or chunk == 0 or rows <= chunk < plain / 1e-5


@pytest.mark.slow
@pytest.mark.skipif(not OLD_PYTHONS, reason="JAX2TF_OLD_PYTHONS names no old TensorFlow")
def test_old_tensorflows_take_the_form_that_they_can_run(tmp_path):
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.relu(nn.Conv(64, (3, 3), feature_group_count=64)(x))
            return drift(PARAMS, nn.Dense(4)(nn.Conv(64, (3, 3))(x).mean((1, 2))))

    x, network = floats(4, 24, 24, 64), Network()
    params, spec = network.init(jax.random.key(0), x), tf.TensorSpec([None, 24, 24, 64], name="x")
    for release in ("2.15", "2.22"):
        options = {"examples": [x], "min_tf_version": release}
        assert not jax2tf.save(
            tmp_path / release, network.apply, [spec], params, **options
        ).warnings
    cases = [("2.15", 1), ("2.15", 4), ("2.22", 4)]
    requests = [(tmp_path / release, "serving_default", {"x": x[:rows]}) for release, rows in cases]
    for python in OLD_PYTHONS:
        for xla in (True, False):
            results = cpp_loader.run_traced(requests, xla=xla, python=python)
            for (_, rows), (answer, _) in zip(cases, results):
                assert not isinstance(answer, cpp_loader.LoaderError), str(answer)
                assert_same(answer, jax.jit(network.apply)(params, x[:rows]), 1e-4)
            assert ["Sin" not in ops for _, ops in results] == [xla, xla, False]
