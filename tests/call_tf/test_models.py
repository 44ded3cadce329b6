"""`load` and `from_tf`: TensorFlow models as pure JAX models."""

import re

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import jax2tf
from examples import finetune_keras
from tests.call_tf.functions import assert_close, rand

X = rand(4, 3)
SPEC = tf.TensorSpec([None, 3])


def convnet(x):
    x = layers.BatchNormalization()(layers.Conv2D(4, 3)(layers.Reshape((6, 4, 1))(x)))
    return layers.Flatten()(layers.MaxPooling2D()(layers.ReLU()(x)))


def attention(x):
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x))
    return layers.GlobalAveragePooling1D()(x)


def lstm(x):
    return layers.LSTM(8)(x)


@pytest.mark.slow
@pytest.mark.parametrize("body", [convnet, attention, lstm])
def test_keras_exports_match_and_fine_tune(body, tmp_path):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((6, 4))
    original = keras.Model(inputs, layers.Dense(2)(body(inputs)))
    original.export(tmp_path / "original", verbose=False)
    x = rand(16, 6, 4)

    model = jax2tf.load(tmp_path / "original")
    assert_close(model(x), original(x))
    assert len(model.params) == len(original.trainable_variables)
    tuned, losses = finetune_keras.finetune(model, x, (x[:, -1, 0] > 0).astype(int), steps=30)
    assert losses[-1] < losses[0] / 2
    want = jax.jit(tuned)(x)

    jax2tf.save(tmp_path / "tuned", tuned, [tf.TensorSpec([None, 6, 4])])
    assert_close(tf.saved_model.load(str(tmp_path / "tuned"))(x[:5]), want[:5])
    assert_close(tuned.tf_object.serve(x), original(x))
    tuned.write_back()
    assert_close(tuned.tf_object.serve(x), want)


@pytest.mark.slow
def test_the_example(capsys):
    finetune_keras.main()
    first, last, accuracy, difference = map(float, re.findall(r"\d\.\S+", capsys.readouterr().out))
    assert last < first / 4 and accuracy > 0.9 and difference < 1e-4


class Affine(tf.Module):
    def __init__(self):
        self.weights = tf.Variable(rand(3, 2), name="w")
        self.zero_point = tf.Variable(tf.ones(2), name="w")
        self.calls = tf.Variable(0, dtype=tf.int64, trainable=False, name="calls")

    @tf.function(input_signature=[SPEC], autograph=False)
    def __call__(self, x):
        self.calls.assign_add(1)
        return x @ self.weights + self.zero_point


def saved(path, module, **options):
    tf.saved_model.save(module, str(path), **options)
    return path


def test_apply_is_pure(staging, tmp_path):
    model = jax2tf.load(saved(tmp_path, Affine()))
    assert repr(model) == "TfModel(params=['w', 'w_1'], state=['calls'])"
    params = jax.tree.map(lambda p: 2 * p, model.params)
    y, state = staging(model.apply)(params, model.state, X)
    assert_close(y, 2 * (X @ rand(3, 2) + 1))
    assert not jax.make_jaxpr(model.apply)(params, state, X).effects
    assert model.tf_object.calls.numpy() == 0
    model.write_back(state=model.apply(params, state, X)[1])
    assert model.tf_object.calls.numpy() == 2


def test_a_model_is_a_pytree_under_vmap_and_grad():
    module = Affine()
    model = jax2tf.from_tf(module, X)
    per_row = jax.vmap(jax.grad(lambda m, row: m(row[None]).sum(), allow_int=True), (None, 0))
    assert_close(jax.jit(per_row)(model, X).params["w"], np.stack([X, X], -1))
    ensemble = jax.tree.map(lambda p: jnp.stack([p, 2 * p]), model.params)
    outputs = jax.vmap(lambda params: model.apply(params, model.state, X)[0])(ensemble)
    assert_close(outputs, np.stack([module(X), 2 * module(X)]))


def test_a_layer_in_training_mode():
    net = keras.Sequential([layers.BatchNormalization(), layers.Dropout(0.5)])
    model, x = jax2tf.from_tf(net, SPEC, training=True), rand(32, 3)
    apply = jax.jit(model.apply)
    first, state = apply(model.params, model.state, x)
    second, _ = apply(model.params, state, x)
    assert not np.array_equal(first, second)
    assert_close(model(x, training=False), net(x))
    assert_close(first, net(x, training=True))
    statistics = net.layers[0].non_trainable_variables
    assert_close([state[v.path] for v in statistics], [v.numpy() for v in statistics])


def test_random_ops_take_their_seed_from_the_state():
    model = jax2tf.from_tf(lambda x: tf.nn.dropout(x, 0.5), tf.TensorSpec([64]))
    ones = jnp.ones(64)
    y, state = jax.jit(model.apply)({}, model.state, ones)
    assert_close((model(ones), jax.grad(lambda x: model(x).sum())(ones)), (y, y))
    assert not np.array_equal(model.apply({}, state, ones)[0], y)


def test_signatures(staging, tmp_path):
    module = tf.Module()
    module.scale = tf.Variable(2.0)
    mix = tf.function(lambda z, a: {"y": z * module.scale - tf.cast(a, tf.float32)})
    specs = tf.TensorSpec([None, 3], name="z"), tf.TensorSpec([], tf.int64, name="a")
    signatures = {
        "mix": mix.get_concrete_function(*specs),
        "negate": tf.function(lambda x: -x).get_concrete_function(SPEC),
    }
    saved(tmp_path, module, signatures=signatures)
    call = staging(jax2tf.load(tmp_path, "mix"))
    for result in (call(X, 1), call(a=1, z=X), call({"z": X, "a": 1})):
        assert_close(result["y"], 2 * X - 1)
    assert_close(staging(jax2tf.load(tmp_path, "negate"))(X), -X)
    with pytest.raises(TypeError, match=r"takes the inputs \['z', 'a'\]"):
        call(X)
    with pytest.raises(jax2tf.ShapeError, match=r"input 'z' has shape \(4, 2\)"):
        call(X[:, :2], 1)
    with pytest.raises(TypeError, match="input 'a' is float32, but the model expects int64"):
        call(X, 1.5)
    for name, problem in [(None, "no default signature"), ("other", "no signature 'other'")]:
        with pytest.raises(jax2tf.ModelError, match=f"{problem}.*'mix', 'negate'"):
            jax2tf.load(tmp_path, name)


@pytest.mark.parametrize("names", [("z.b", "a"), ("a0", "a.b"), ("a.b", "a0"), ("b", "Z")])
def test_input_names_that_python_cannot_spell(names, staging, tmp_path):
    specs = [tf.TensorSpec([None, 3], name=name) for name in names]
    difference = tf.function(lambda p, q: {"y": p - 2 * q}, autograph=False)
    saved(tmp_path, tf.Module(), signatures={"f": difference.get_concrete_function(*specs)})
    call, named = staging(jax2tf.load(tmp_path, "f")), dict(zip(names, [X, 3 * X]))
    for result in (call(**named), call(named), call(X, 3 * X)):
        assert_close(result["y"], -5 * X)
    with pytest.raises(TypeError, match=re.escape(f"takes the inputs {list(names)}")):
        call({names[0]: X, "misspelt": X})


def test_a_tensorflow_1_model(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 3])
        y = x * v1.get_variable("scale", initializer=2.0)
        y += v1.get_variable("reference", initializer=1.0, use_resource=False)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": y})
    model = jax2tf.load(tmp_path / "model")
    assert_close(model(X)["y"], 2 * X + 1)
    assert_close(jax.jit(jax.grad(lambda m: m(X)["y"].sum()))(model).params["scale"], X.sum())


def test_tensorflow_1_control_flow(tmp_path):
    v1 = tf.compat.v1
    v1.disable_control_flow_v2()
    try:
        for name, body in [
            ("cond", lambda x: tf.cond(x > 0, lambda: x * x, lambda: tf.constant(7.0))),
            ("loop", lambda x: tf.while_loop(lambda v: v < 9, lambda v: [v * 2], [x])[0]),
        ]:
            with tf.Graph().as_default(), v1.Session() as session:
                x = v1.placeholder(tf.float32, [])
                v1.saved_model.simple_save(session, str(tmp_path / name), {"x": x}, {"y": body(x)})
    finally:
        v1.enable_control_flow_v2()
    model = jax.jit(jax2tf.load(tmp_path / "cond"))
    assert [model(3.0)["y"], model(-3.0)["y"]] == [9, 7]
    slope = jax.grad(lambda x: model(x)["y"])
    assert [slope(3.0), slope(-3.0)] == [6, 0]
    with pytest.raises(jax2tf.ConversionError, match="TensorFlow 1 while loop"):
        jax2tf.load(tmp_path / "loop")(1.0)


def test_a_model_with_a_vocabulary_is_saved_again(tmp_path):
    (tmp_path / "words.txt").write_text("7\n3\n")
    module = tf.Module()
    file = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
    module.table = tf.lookup.StaticHashTable(file, 2)
    module.rows = tf.Variable(X, name="rows")
    embed = lambda ids: tf.gather(module.rows, module.table.lookup(tf.as_string(ids)))
    module.embed = tf.function(embed, [tf.TensorSpec([None], tf.int64)])
    model, ids = jax2tf.load(saved(tmp_path / "first", module), "embed"), np.int32([3, 7, 0])
    assert_close(jax.jit(model)(ids), X[[1, 0, 2]])
    slopes = jax.jit(jax.grad(lambda m: m(ids).sum()))(model)
    assert_close(slopes.params["rows"][:, 0], np.r_[1, 1, 1, 0])
    jax2tf.save(tmp_path / "second", model, [tf.TensorSpec([None], tf.int32)])
    assert_close(tf.saved_model.load(str(tmp_path / "second"))(ids), X[[1, 0, 2]])


@pytest.mark.parametrize("backend", ["xla", "tf"])
def test_our_own_models_load_train_and_save_again(backend, tmp_path):
    fn = lambda params, x: {"y": jnp.tanh(x @ params["w"])}
    params = {"w": rand(3, 2)}
    jax2tf.save(tmp_path / "é 1", fn, [SPEC], params, backend=backend, trainable=True)
    model = jax2tf.load(f"{tmp_path}/é 1/")
    slopes = jax.jit(jax.grad(lambda m: m(X)["y"].sum()))(model)
    assert_close(slopes.params, jax.grad(lambda p: fn(p, X)["y"].sum())(params))
    jax2tf.save(tmp_path / "again", model, [SPEC])
    assert_close(jax2tf.load(tmp_path / "again")(X), fn(params, X))


@pytest.mark.parametrize("backend", ["xla", "tf"])
def test_the_hessian_of_a_loaded_model(backend, tmp_path):
    fn, w = lambda w, x: jnp.tanh(x @ w) * jax.lax.stop_gradient(x[:, :2]), rand(3, 2)
    jax2tf.save(tmp_path, fn, [SPEC], w, backend=backend, trainable=True)
    hessian = lambda f: jax.hessian(lambda x: (f(x) ** 2).sum())(X[:1])
    assert_close(hessian(jax2tf.load(tmp_path)), hessian(lambda x: fn(w, x)))


@pytest.mark.parametrize("backend", ["xla", "tf"])
def test_a_default_save_has_jaxs_input_derivatives(backend, tmp_path):
    fn = lambda w, x: jnp.tanh(x @ w) * jax.lax.stop_gradient(x[:, :1])
    jax2tf.save(tmp_path, fn, [SPEC], X.T, backend=backend)
    model, reference = jax2tf.load(tmp_path), lambda x: fn(X.T, x)
    assert_close(jax.jvp(model, [X], [X]), jax.jvp(reference, [X], [X]))
    hessian = lambda f: jax.hessian(lambda x: f(x).sum())(X)
    if backend == "tf":
        assert_close(hessian(model), hessian(reference))
    else:
        with pytest.raises(LookupError, match="does not hold a derivative of this order"):
            hessian(model)


def truncate(file):
    file.write_bytes(file.read_bytes()[:40])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.rename(path.with_name("x")), "does not exist"),
        (lambda path: (path / "saved_model.pb").unlink(), "saved_model.pb is missing"),
        (lambda path: truncate(path / "saved_model.pb"), "saved_model.pb' is truncated"),
        (lambda path: (path / "variables/variables.index").unlink(), "variables.index is missing"),
        (lambda path: truncate(next(path.glob("variables/*data*"))), "weights in .* are truncated"),
        (
            lambda path: [
                (path / "assets.extra").mkdir(),
                (path / "assets.extra/jax2tf.json").write_text('{"format_version": 99}'),
            ],
            "written by a newer jax2tf",
        ),
    ],
)
def test_load_names_what_is_broken(damage, cause, tmp_path):
    damage(saved(tmp_path / "1", Affine()))
    with pytest.raises(jax2tf.ModelError, match=cause):
        jax2tf.load(tmp_path / "1")


def test_load_names_what_it_cannot_call(tmp_path):
    saved(tmp_path / "base/1", tf.Module())
    with pytest.raises(jax2tf.ModelError, match="base path that holds versions"):
        jax2tf.load(tmp_path / "base")
    with pytest.raises(jax2tf.ModelError, match="no signature and no saved function"):
        jax2tf.load(tmp_path / "base/1")
    module = tf.Module()
    module.python = tf.function(lambda x: tf.py_function(print, [x], tf.float32), [SPEC])
    module.text = tf.function(tf.strings.length, [tf.TensorSpec([], tf.string, "words")])
    saved(tmp_path / "model", module)
    with pytest.raises(jax2tf.ModelError, match="calls a Python function"):
        jax2tf.load(tmp_path / "model", "python")
    with pytest.raises(jax2tf.ModelError, match=r"the input 'words' .* JAX has no arrays for"):
        jax2tf.load(tmp_path / "model", "text")(X)


def test_misuse_of_a_model():
    model = jax2tf.from_tf(Affine(), SPEC)
    params, state = model.params, model.state
    for given, message in [
        (({**params, "w": X}, state), r"'w' has shape \(4, 3\), but the model expects \(3, 2\)"),
        (({**params, "v": X}, state), "no variable 'v'"),
        (({}, state), "'w' is in neither params nor state"),
        (({**params, **state}, {}), "have to be in state"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.apply(*given, X)
    weight = tf.Variable(1.0, name="unseen")
    with pytest.raises(jax2tf.ModelError, match="'unseen:0', which from_tf did not see"):
        jax2tf.from_tf(lambda x: x * weight)(X)
    with pytest.raises(TypeError, match="needs a callable"):
        jax2tf.from_tf("path")
    with pytest.raises(TypeError, match="TensorSpecs or arrays"):
        jax2tf.from_tf(tf.sin, (4, 3))


def test_a_loaded_model_keeps_its_guards_against_grappler(tmp_path):
    fn = lambda x: (x[:, :2] - x[:, 1:] + 1e-8, ~(x[:, :2] < x[:, 1:]))
    x = np.float32([[1, 1, 1], [np.nan, 2, 2]])
    jax2tf.save(tmp_path, fn, [SPEC])
    for got, want in zip(jax.tree.leaves(jax2tf.load(tmp_path)(x)), jax.jit(fn)(x), strict=True):
        np.testing.assert_array_equal(got, want)


def test_a_loaded_model_takes_an_empty_batch_under_vmap_and_grad(tmp_path):
    def fn(w, x):
        rows = jnp.tanh(x @ w).reshape(-1, 4, 2, 8).swapaxes(1, 2).reshape(-1, 16)
        return rows @ w.reshape(16, 12)

    w, empty = rand(3, 64), np.zeros((2, 0, 3), np.float32)
    jax2tf.save(tmp_path, fn, [SPEC], w)
    model = jax2tf.load(tmp_path)
    assert jax.vmap(model)(empty).shape == jax.vmap(fn, (None, 0))(w, empty).shape
    assert jax.grad(lambda x: model(x).sum())(empty[0]).shape == (0, 3)
