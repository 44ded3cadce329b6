import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from flax import linen as nn

import jax2tf
from tests.support.optimized import assert_close, check, rand, run_optimized

WIDTH, DEPTH = 256, 32
KEY = jax.random.key(0)
X = rand(3, 40, WIDTH)
PARAMS = {
    **{name: rand(WIDTH, WIDTH, seed=i) / 16 for i, name in enumerate(("q", "k", "v", "out"))},
    "qkv": rand(WIDTH, 3 * WIDTH) / 16,
    "biases": [rand(WIDTH, seed=i) for i in range(3)],
    "slopes": rand(8, 1, 1),
    "mix": rand(8, 8),
}


def heads(x):
    return x.reshape(*x.shape[:2], x.shape[2] // DEPTH, DEPTH)


def project(p, x):
    return [heads(x @ p[name]) for name in "qkv"]


def attend(q, k, v, adjust=lambda scores: scores):
    scores = adjust(jnp.einsum("bqhd,bkhd->bhqk", q, k) / DEPTH**0.5)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def finish(p, x, attended):
    return x + attended.reshape(x.shape) @ p["out"]


def rotate(x):
    angles = jnp.arange(x.shape[1])[:, None, None] / (1.0 + jnp.arange(DEPTH // 2))
    a, b = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def some_biases(p, x):
    q, k, v = project(p, x)
    return attend(*(heads(y.reshape(x.shape) + b) for y, b in zip((q, v), p["biases"])), k)


def grouped(p, x):
    k, v = (heads(x @ p[name][:, : 2 * DEPTH]) for name in "kv")
    return jax.nn.dot_product_attention(heads(x @ p["q"]), k, v, is_causal=True)


def stacked(p, x):
    qkv = (x @ p["qkv"]).reshape(*x.shape[:2], 3, -1, DEPTH)
    return attend(*jnp.unstack(qkv, axis=2))


def with_scores(adjust):
    return lambda p, x: attend(*project(p, x), lambda scores: adjust(p, x, scores))


def with_operands(change):
    return lambda p, x: attend(*map(change, project(p, x)))


USUAL = {
    "plain": lambda p, x: attend(*project(p, x)),
    "some biases": some_biases,
    "grouped queries": grouped,
    "stacked": stacked,
    "split": lambda p, x: attend(*map(heads, jnp.split(x @ p["qkv"], 3, -1))),
    "sliced": lambda p, x: attend(
        *(heads((x @ p["qkv"])[..., i : i + 256]) for i in (512, 0, 256))
    ),
    "interleaved": lambda p, x: attend(*jnp.split((x @ p["qkv"]).reshape(-1, 40, 8, 96), 3, -1)),
    "cross": lambda p, x: attend(heads(x @ p["q"]), *project(p, jnp.tanh(x[:, :25]))[1:]),
    "masked": with_scores(lambda p, x, s: jnp.where(x[:, None, None, :, 0] > 0, s, -1e9)),
    "a slope for each head": with_scores(lambda p, x, s: s + p["slopes"] * np.arange(40.0)),
    "rotary": with_operands(rotate),
    "normalized": with_operands(jax.nn.standardize),
}
MIXING = {
    "heads mix": with_scores(lambda p, x, s: jnp.einsum("bhqk,hg->bgqk", s, p["mix"])),
    "a mean over heads": with_scores(lambda p, x, s: s - s.mean(1, keepdims=True)),
    "a sum over heads": with_scores(lambda p, x, s: s - s.sum(1, keepdims=True)),
    "heads reversed": with_scores(lambda p, x, s: s[:, ::-1]),
    "heads rolled": with_scores(lambda p, x, s: jnp.roll(s, 1, 1)),
    "a live bias for each head": with_scores(lambda p, x, s: s + x[:, :8, :1, None]),
    "one head": lambda p, x: jax.nn.softmax((x @ p["q"]) @ (x @ p["k"]).mT / 16) @ x @ p["v"],
}


def layer(attention):
    return lambda p, x: finish(p, x, attention(p, x))


@pytest.mark.parametrize("name", USUAL)
def test_attention_has_one_softmax_kernel(name):
    assert check(layer(USUAL[name]), PARAMS, X)["Softmax"] == 1


@pytest.mark.parametrize("name", MIXING)
def test_heads_that_depend_on_each_other_keep_their_values(name):
    check(layer(MIXING[name]), PARAMS, X)


@pytest.mark.parametrize("library", ["flax", "equinox"])
def test_layers_of_libraries(library):
    if library == "flax":
        fn = (module := nn.MultiHeadDotProductAttention(4)).apply
        params = jax.tree.map(lambda w: w + rand(*w.shape) / 50, module.init(KEY, X))
    else:
        module = eqx.nn.MultiheadAttention(4, WIDTH, key=KEY)
        params, static = eqx.partition(module, eqx.is_array)
        fn = lambda p, x: jax.vmap(eqx.combine(p, static))(x, x, x)
    assert check(fn, params, X)["Softmax"] == 1


def test_no_weight_is_stored_twice():
    params = {name: PARAMS[name] for name in ("q", "k", "v", "out")}
    run = run_optimized(layer(USUAL["plain"]), params, X)
    assert run.kernels["MatMul"] == 4
    assert sum(weight.value.size for weight in run.program.weights) == 4 * WIDTH**2


def test_attention_that_is_also_returned_is_computed_once():
    def fn(p, x):
        attended = attend(*project(p, x))
        return finish(p, x, attended), attended

    assert check(fn, PARAMS, X)["Softmax"] == 1


def test_a_projection_that_also_feeds_something_else_is_computed_once():
    def fn(p, x):
        q, k, other = jnp.split(x @ p["qkv"], 3, -1)
        return finish(p, x, attend(heads(q), heads(k), heads(k))), other

    assert check(fn, PARAMS, X)["MatMul"] == 2


def test_layers_that_share_weights_do_not_copy_them():
    once = layer(USUAL["plain"])
    twice = lambda p, x: once(p, once(p, x))
    run = run_optimized(twice, PARAMS, X)
    assert_close(run.outputs, jax.jit(twice)(PARAMS, X), 1e-5)
    assert sum(weight.value.size for weight in run.program.weights) == 4 * WIDTH**2


def test_special_values_and_an_empty_batch():
    x = X.copy()
    x[0, 3, 5], x[1, 0, 0] = np.nan, np.inf
    check(layer(USUAL["masked"]), PARAMS, x)
    check(layer(USUAL["masked"]), PARAMS, X[:0])


def test_bfloat16():
    fn = layer(USUAL["some biases"])
    assert check(fn, PARAMS, X, tolerance=0.03, precision="bfloat16")["Softmax"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "split", "rotary"])
def test_any_length(name, tmp_path):
    fn = layer(USUAL[name])
    jax2tf.save(tmp_path, fn, [tf.TensorSpec([None, None, WIDTH])], params=PARAMS)
    model = tf.saved_model.load(str(tmp_path))
    for x in (X, X[:1, :1], X[:2, :7]):
        assert_close([model(x).numpy()], jax.jit(fn)(PARAMS, x), 1e-5)


def test_a_projection_keeps_its_precision():
    def attention(p, x):
        exact = heads(jnp.matmul(x, p["k"], precision="highest"))
        return attend(heads(x @ p["q"]), exact, heads(x @ p["v"]))

    weights = run_optimized(layer(attention), PARAMS, X, precision="bfloat16").program.weights
    assert sum(w.value.size for w in weights if w.value.dtype == np.float32) == WIDTH**2


def test_dequantized_weights_are_not_rearranged_on_every_call():
    quantized = {name: (PARAMS[name] * 400).astype(np.int8) for name in ("q", "k", "v", "out")}

    def fn(p, x):
        p = {name: weights.astype(np.float32).T / 400 for name, weights in p.items()}
        return layer(USUAL["plain"])(p, x)

    assert not {"Slice", "StridedSlice", "ConcatV2"} & check(fn, quantized, X).keys()


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "itemsize"), [(None, 4), ("bfloat16", 2)])
def test_signatures_share_folded_weights(precision, itemsize, tmp_path):
    def inspect(p, x):
        attended = attend(*project(p, x))
        return finish(p, x, attended), attended

    spec = [tf.TensorSpec([None, *X.shape[1:]])]
    signatures = {
        "predict": jax2tf.Signature(layer(USUAL["plain"]), spec),
        "inspect": jax2tf.Signature(inspect, spec),
    }
    jax2tf.save(tmp_path, signatures, params=PARAMS, precision=precision)
    variables = tf.saved_model.load(str(tmp_path)).variables
    assert [v.numpy().nbytes for v in variables] == [WIDTH**2 * itemsize] * 4


@pytest.mark.slow
def test_a_long_unrolled_loop_before_a_dense_layer():
    def fn(w, x):
        for _ in range(1100):
            x = jnp.sin(x)
        return x @ w

    check(fn, PARAMS["out"], X[0], tolerance=1e-4)
