"""Models of Flax, Equinox and Keras save with no glue, and their state keeps advancing."""

import concurrent.futures
import dataclasses
import functools
import os
import subprocess
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from flax import linen as nn

import jax2tf
from jax2tf.saved_models.capture import libraries
from jax2tf.saved_models.capture.traced_signature import TracedSignature
from jax2tf.saved_models.verify.replay import loaded
from tests.support import cpp_loader
from tests.support.saving import ROWS, X, assert_same, floats, names, reloaded, without_jax
from tests.support.stateful import Stateful

KEY = jax.random.key(0)


def nnx_model(nnx):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.hidden = nnx.Linear(4, 32, rngs=rngs)
            self.norm = nnx.BatchNorm(32, momentum=0.5, rngs=rngs)
            self.dropout = nnx.Dropout(0.2, rngs=rngs)
            self.out = nnx.Linear(32, 2, rngs=rngs)

        def __call__(self, features):
            return self.out(self.dropout(nnx.relu(self.norm(self.hidden(features)))))

    return Net(nnx.Rngs(0))


def test_nnx_in_eval_mode_is_a_pure_model(tmp_path, nnx):
    model = nnx_model(nnx)
    model(X)
    model.eval()
    signature = jax2tf.save(tmp_path, model, [ROWS]).signatures["serving_default"]
    assert signature.rows_independent and not signature.stateful
    assert_same(cpp_loader.run(tmp_path, {"features": X}), model(X))


def test_nnx_in_training_mode_gets_a_warning(nnx, tmp_path):
    def warnings(fn):
        return " ".join(TracedSignature("f", jax2tf.Signature(fn, [ROWS])).warnings)

    model = nnx_model(nnx)
    assert "Warning: the NNX model is in training mode" in str(jax2tf.save(tmp_path, model, [ROWS]))
    assert "BatchNorm updates" in warnings(lambda x: model.norm(jnp.tile(x, 8)))
    assert "Dropout draws" in warnings(lambda x: model.dropout(x, rngs=nnx.Rngs(0)))
    assert not warnings(lambda x: model.dropout(x, deterministic=True))
    model.eval()
    assert not warnings(lambda x: model(x) + jax.random.normal(jax.random.key(0)))


def test_nnx_state_is_shared_by_signatures_and_advances_as_in_jax(tmp_path, nnx):
    model = nnx_model(nnx)
    signatures = {"train": model, "mean": jax2tf.Signature(lambda: model.norm.mean[...], [])}
    saved = reloaded(tmp_path, signatures, [ROWS])
    assert {"norm/mean", "dropout/rngs/count"} <= set(saved.weights)
    for _ in range(2):
        assert_same(saved.train(X), model(X))
        assert_same(saved.mean(), model.norm.mean[...])


def test_a_key_that_is_drawn_but_unused_is_no_state(tmp_path, nnx):
    model = nnx.RNN(nnx.SimpleCell(4, 3, rngs=nnx.Rngs(0)))
    report = jax2tf.save(tmp_path, model, [tf.TensorSpec([None, 2, 4])], batch_buckets=[2])
    assert not report.signatures["serving_default"].stateful


def test_a_signature_can_reseed_another(tmp_path, nnx):
    model = nnx.Dropout(0.5, rngs=nnx.Rngs(dropout=0))

    def reseed(seed):
        nnx.reseed(model, dropout=jax.random.key(seed))
        return seed

    signatures = {"drop": model, "reseed": jax2tf.Signature(reseed, [tf.TensorSpec([], tf.int32)])}
    saved = reloaded(tmp_path, signatures, [ROWS])
    saved.drop(X), saved.reseed(tf.constant(5)), reseed(5)
    assert_same(saved.drop(X), model(X))


FINE_TUNE = """
import numpy as np, tensorflow as tf
x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")

def fine_tune(source, destination):
    model = tf.saved_model.load(source)
    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - x[:, :2]) ** 2)
        slopes = tape.gradient(loss, model.trainable_variables)
        for variable, slope in zip(model.trainable_variables, slopes):
            variable.assign_sub(0.03 * slope)
        return loss
    losses = [float(step()) for _ in range(40)]
    tf.saved_model.save(model, destination, model.signatures)
    return np.mean(losses[:3]), np.mean(losses[-3:])

first, second = fine_tune(*sys.argv[1:3]), fine_tune(*sys.argv[2:4])
assert second[1] < second[0] < first[0] / 2, (first, second)
"""


def test_nnx_fine_tunes_and_saves_again_without_jax(tmp_path, nnx):
    model = nnx_model(nnx)
    saved = reloaded(tmp_path / "0", model, [ROWS], trainable=True)
    assert names(saved.trainable_variables) == [
        *("hidden/bias", "hidden/kernel", "norm/bias", "norm/scale", "out/bias", "out/kernel")
    ]
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(saved(X) ** 2)
    want = nnx.grad(lambda model: (model(X) ** 2).sum())(model)
    got = tape.gradient(loss, saved.weights["hidden/kernel"])
    assert_same(got, want["hidden"]["kernel"][...], 1e-3)
    assert without_jax(FINE_TUNE, *(tmp_path / str(n) for n in range(3))).wait() == 0


class Linen(nn.Module):
    train: bool = False

    @nn.compact
    def __call__(self, features):
        h = nn.BatchNorm(not self.train, momentum=0.5)(nn.Dense(32)(features))
        return nn.Dense(2)(nn.Dropout(0.5, deterministic=not self.train)(h))


@pytest.fixture(scope="module")
def variables():
    return jax.jit(Linen().init)(KEY, X)


@pytest.mark.parametrize("form", ["apply", "bound", "partial"])
def test_linen_for_inference(tmp_path, variables, form):
    model = Linen()
    fn, params = {
        "apply": (model.apply, variables),
        "bound": (model.bind(variables), None),
        "partial": (functools.partial(model.apply, variables), None),
    }[form]
    report = jax2tf.save(tmp_path, fn, [ROWS], params)
    assert not report.signatures["serving_default"].stateful
    saved = tf.saved_model.load(str(tmp_path))
    assert "params/Dense_1/kernel" in saved.weights
    assert_same(saved(features=X), model.apply(variables, X))


def test_linen_in_training_keeps_statistics_and_draws_new_masks(tmp_path, variables):
    model = Linen(train=True)
    saved = reloaded(tmp_path, model.apply, [ROWS], variables, trainable=True, backend="xla")
    assert all(name.startswith("params/") for name in names(saved.trainable_variables))
    first = saved(X)
    _, state = model.apply(variables, X, rngs={"dropout": KEY}, mutable=["batch_stats"])
    mean = saved.weights["batch_stats/BatchNorm_0/mean"]
    assert_same(mean.numpy(), state["batch_stats"]["BatchNorm_0"]["mean"])
    assert not np.allclose(first, saved(X))


@pytest.mark.slow
def test_linen_state_is_found_through_a_function(tmp_path, variables):
    def twice(variables, x):
        for _ in range(2):
            y, state = Linen(True).apply(variables, x, rngs=KEY, mutable=["batch_stats"])
            variables = variables | state
        return y, state

    saved = reloaded(tmp_path, twice, [ROWS], variables)
    for _ in range(2):
        want, state = twice(variables, X)
        variables = variables | state
        assert_same(saved(X), want, 1e-4)
    mean = saved.weights["batch_stats/BatchNorm_0/mean"]
    assert_same(mean.numpy(), state["batch_stats"]["BatchNorm_0"]["mean"])


def test_a_returned_dict_is_not_state(tmp_path, variables):
    class Pair(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x, {"params": {"w": 2 * self.param("w", nn.initializers.ones, (4,))}}

    def lookalike(variables, x):
        stats = jax.tree.map(lambda value: value + 1, variables["batch_stats"])
        return Linen().apply(variables, x), {"batch_stats": stats}

    centred = lambda p, x: ((x - p["mean"]) @ p["params"]["w"], {"mean": x.mean(0)})
    for fn, params in [
        (centred, {"params": {"w": floats(4, 2)}, "mean": np.zeros(4, "f")}),
        (Pair().apply, Pair().init(KEY, X)),
        (lookalike, variables),
    ]:
        saved = reloaded(tmp_path, fn, [ROWS], params)
        assert_same([saved(X), saved(X)], [jax.jit(fn)(params, X)] * 2)


def test_linen_needs_its_variables_and_sends_nothing_that_it_sows(tmp_path):
    class Sowing(nn.Module):
        def __call__(self, x):
            self.sow("losses", "balance", x.mean())
            return 2 * x

    with pytest.raises(TypeError, match="needs its variables"):
        jax2tf.save(tmp_path, Sowing(), [ROWS])
    assert_same(reloaded(tmp_path, Sowing().apply, [ROWS], Sowing().init(KEY, X))(X), 2 * X)


def test_equinox_module_for_one_example_gets_a_batch(tmp_path):
    model = eqx.nn.MLP(4, 2, 8, 1, key=KEY)
    saved = reloaded(tmp_path, model, [ROWS], trainable=True)
    assert "layers/1/weight" in names(saved.trainable_variables)
    assert_same(saved(X), jax.vmap(model)(X))


@pytest.mark.filterwarnings("ignore:\\s*Possibly assigning")
def test_equinox_weights_are_found_through_transformations(tmp_path):
    fn = eqx.filter_jit(jax.vmap(eqx.nn.Linear(4, 2, key=KEY)))
    saved = reloaded(tmp_path, fn, [ROWS], trainable=True)
    assert names(saved.trainable_variables) == ["bias", "weight"]


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (eqx.nn.Linear(4, 4, key=KEY), [4, 4]),
        (eqx.nn.Sequential([eqx.nn.Lambda(lambda x: x - x.mean(0))]), [3, 4]),
        (eqx.nn.Lambda(lambda x: x.mean(1)), [None, 3, 4]),
        (eqx.nn.Lambda(lambda x: x / len(x)), [None, 4]),
        (eqx.nn.Lambda(lambda x: x / jnp.linalg.norm(x)), [None, 4]),  # the same for one row
    ],
)
def test_equinox_module_that_runs_both_ways_needs_a_choice(tmp_path, module, shape):
    spec, x = tf.TensorSpec(shape), floats(*(size or 3 for size in shape))
    with pytest.raises(jax2tf.ConversionError, match=r"runs both .* `jax.vmap\(model\)`"):
        jax2tf.save(tmp_path, module, [spec], examples=[x] if shape == [None, 4] else None)
    assert_same(reloaded(tmp_path, jax.vmap(module), [spec])(x), jax.vmap(module)(x))
    assert_same(reloaded(tmp_path, lambda x: module(x), [x])(x), module(x))


def test_equinox_module_that_gives_one_result_both_ways(tmp_path):
    module = eqx.nn.Lambda(lambda x: x - x.mean(-1, keepdims=True))
    assert_same(reloaded(tmp_path, module, [ROWS])(X), module(X))


def test_equinox_module_whose_width_is_a_verified_batch_size_gets_a_batch(tmp_path):
    model, x = eqx.nn.Linear(3, 2, key=KEY), floats(3, 3)
    assert_same(reloaded(tmp_path, model, [tf.TensorSpec([None, 3])])(x), jax.vmap(model)(x))


@pytest.mark.slow
def test_equinox_state_and_dropout_advance(tmp_path):
    model, state = eqx.nn.make_with_state(Stateful)()
    with pytest.raises(jax2tf.ShapeError, match=r"Fix that size in its tf\.TensorSpec"):
        jax2tf.save(tmp_path, model, [ROWS], state)  # JAX's pmean needs to know the batch size
    report = jax2tf.save(tmp_path, eqx.nn.inference_mode(model), [ROWS], state)
    assert not report.signatures["serving_default"].stateful
    saved = reloaded(tmp_path, model, [tf.TensorSpec([5, 4])], state)
    call = jax.vmap(functools.partial(model, key=KEY), (0, None), (0, None), "rows")
    masks = []
    for x in (X, floats(5, 4, seed=1)):
        got, (want, state) = saved(x), call(x, state)
        assert_same(got["normal"], want["normal"], 1e-4)
        masks.append(got["dropped"].numpy() == 0)
    assert (masks[0] != masks[1]).any() and (masks[0][0] != masks[0][1:]).any()


def test_a_returned_state_must_succeed_one_equinox_state(tmp_path):
    model, frozen = eqx.nn.make_with_state(Stateful)()
    running = jax.tree.map(jnp.copy, frozen)
    call = jax.vmap(functools.partial(model, key=KEY), (0, None), (0, None), "rows")
    fn = lambda x: (call(x, frozen)[0], call(x, running)[1])
    with pytest.raises(jax2tf.ConversionError, match="reaches 2 of that structure"):
        jax2tf.save(tmp_path, fn, [tf.TensorSpec([5, 4])])


def test_state_that_only_a_custom_gradient_reads_is_kept(tmp_path):
    gain = jax.new_ref(jnp.full(4, 3.0))
    scaled = jax.custom_vjp(lambda x, gain: x)
    scaled.defvjp(lambda x, gain: (x, gain), lambda gain, slope: (slope * gain, None))
    saved, x = reloaded(tmp_path, lambda x: scaled(x, gain[...]), [ROWS]), tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = saved(x)
    assert_same(tape.gradient(y, x), np.full_like(X, 3))


def test_refs_are_state(tmp_path):
    total = jax.new_ref(jnp.zeros(4))

    def accumulate(x):
        total[...] += x.sum(0)
        return total[...]

    saved = reloaded(tmp_path, accumulate, [ROWS])
    assert_same([saved(X), saved(X)], [X.sum(0), 2 * X.sum(0)])
    assert not total[...].any()


@pytest.mark.parametrize("backend", ["tf", "xla"])
def test_concurrent_requests_lose_no_update(tmp_path, backend):
    count, kernel = jax.new_ref(jnp.float32(0)), floats(4, 300)

    def counted(x):
        h = x @ kernel
        count[...] += 1 + 0 * (h.T @ h).sum()
        return {"count": count[...], "y": h}

    saved = reloaded(tmp_path / "first", counted, [ROWS], trainable=True, backend=backend)
    tf.saved_model.save(saved, tmp_path / "again", saved.signatures)
    for path in (tmp_path / "first", tmp_path / "again"):
        with loaded(path) as predict, concurrent.futures.ThreadPoolExecutor(16) as pool:
            with pytest.raises(jax2tf.VerificationError, match="has shape"):
                predict("serving_default", {"x": X[0]})  # a failed request frees the lock
            answers = pool.map(predict, ["serving_default"] * 160, [{"x": X}] * 160)
            assert sorted(answer["count"] for answer in answers) == list(range(1, 161))
    for _ in range(2):
        with tf.GradientTape() as tape:
            y = saved.signatures["serving_default"](x=X)["y"]
        assert_same(tape.gradient(y, saved.weights["kernel"]), X.T @ np.ones_like(y))
    model = jax2tf.load(tmp_path / "first", "serving_default")
    assert jax.jit(model.apply)(model.params, model.state, X)[1] == {"count": 1}
    assert not jax.make_jaxpr(model.apply)(model.params, model.state, X).effects


def test_state_inside_a_plain_object(tmp_path):
    class Counter:
        def __init__(self):
            self.count = jax.new_ref(jnp.int32(0))

        def step(self, x):
            self.count[...] += 1
            return x * self.count[...]

    saved = reloaded(tmp_path, functools.partial(Counter().step), [ROWS])
    assert_same([saved(X), saved(X)], [X, 2 * X])


BOXES = """
import contextlib, boxes
from jax2tf.saved_models.capture import library
from jax2tf.saved_models.capture.parameters import Parameter

STATEFUL = (boxes.Box,)
convention = lambda fn, params: None
stores = lambda found: [Store(entry.item) for entry in found]

class Store(library.Store):
    def __init__(self, box):
        self.box, self.parameters = box, [Parameter("box", box.value, id(box), False, "found")]

    @contextlib.contextmanager
    def lend(self, call):
        twin = call.stand_ins[id(self.box)] = boxes.Box(call.values[self.parameters[0]])
        yield
        call.values[self.parameters[0]] = twin.value
"""


def test_a_library_is_one_file_that_is_read_only_if_the_user_imported_it(tmp_path, monkeypatch):
    (tmp_path / "boxes.py").write_text(BOXES)
    (tmp_path / "not_imported.py").write_text("raise ImportError")
    Box = dataclasses.make_dataclass("Box", ["value"])
    monkeypatch.setitem(sys.modules, "boxes", types.SimpleNamespace(Box=Box))
    monkeypatch.setattr(libraries, "__path__", [*libraries.__path__, str(tmp_path)])
    box = Box(jnp.zeros(4))

    def accumulate(x):
        box.value += x.sum(0)
        return box.value

    saved = reloaded(tmp_path / "model", accumulate, [ROWS])
    assert_same([saved(X), saved(X)], [X.sum(0), 2 * X.sum(0)])


KERAS = """
import keras, numpy as np, tensorflow as tf, jax2tf, sys
from keras import layers

x = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")
stack = [layers.Dense(32, name="hidden"), layers.BatchNormalization(name="norm")]
stack = [keras.Input([4], name="features"), *stack, layers.Dropout(0.5)]
model = keras.Sequential(stack, name="net")
spec = [tf.TensorSpec([None, 4])]

report = jax2tf.save(sys.argv[1], model, spec)
assert not report.signatures["serving_default"].stateful
saved = tf.saved_model.load(report.path)
assert "net/hidden/kernel" in saved.weights, list(saved.weights)
answer = saved.signatures["serving_default"](features=x)
np.testing.assert_allclose(answer["output_0"], model(x), atol=1e-5)

train = lambda x: model(x, training=True)
saved = tf.saved_model.load(jax2tf.save(sys.argv[1], train, spec, trainable=True).path)
assert len(saved.trainable_variables) == 4
for _ in range(2):
    np.testing.assert_allclose(saved(x), train(x), atol=1e-4)
mean = saved.weights["net/norm/moving_mean"]
np.testing.assert_allclose(mean, model.layers[1].moving_mean, atol=1e-5)

left, right = keras.Input([4], name="left"), keras.Input([4], name="right")
pair = keras.Model([left, right], layers.Dense(2)(left - right))
report = jax2tf.save(sys.argv[1], pair, spec * 2)
assert list(report.signatures["serving_default"].inputs) == ["left", "right"]
named = keras.Model({"right": right, "left": left}, left - right)
saved = tf.saved_model.load(jax2tf.save(sys.argv[1], named, named.inputs).path)
np.testing.assert_allclose(saved(left=3 * x, right=x), 2 * x, atol=1e-5)

images = np.random.default_rng(0).normal(size=(16, 2, 2, 3)).astype("float32")
augmented = keras.Sequential([keras.Input([2, 2, 3]), layers.RandomFlip()])
saved = tf.saved_model.load(jax2tf.save(sys.argv[1], augmented, augmented.inputs).path)
np.testing.assert_array_equal(saved(images), images)
"""


@pytest.mark.slow
def test_keras_on_jax(tmp_path):
    """Keras chooses its back end once in a process."""
    env = os.environ | {"KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, "-c", KERAS, tmp_path], env=env, check=True)
