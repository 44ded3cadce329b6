"""The proof that rows stay apart: what it must accept, what it must not, and that it is sound."""

import random
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from flax import linen as nn
from jax import lax

import jax2tf
from examples import imagenet
from jax2tf.saved_models.capture.traced_signature import TracedSignature
from jax2tf.saved_models.verify.rows.proof import mixing_in_program
from tests.support.saving import ROWS, floats

W = floats(4, 4)
IDS = tf.TensorSpec([None, 4], tf.int32)
SCOPE = {"jax": jax, "jnp": jnp, "lax": lax, "tf": tf, "vmap": jax.vmap, "W": W}
SCOPE |= {"call_tf": jax2tf.call_tf, "key": jax.random.key}

# Expressions in the float32 x and y and the int32 i, all of shape (b, 4).
APART = """
jnp.tanh(x @ W + W[0]) * y
(W @ x.T).T
jnp.einsum("bi,bj,jk->bk", x, y, W)
jax.nn.softmax(x) + jnp.cumsum(y, 1) + jnp.sort(x, 1) + jnp.roll(y, 1, 1) + x[:, ::-1]
jnp.concatenate([x[:, 1:], jnp.ones((b, 1))], 1) + jnp.pad(y, ((0, 0), (1, 0)))[:, :4]
jnp.stack([x, y]).sum(0) + jnp.tile(x[:, ::2], (1, 2)) + lax.top_k(y, 4)[0]
(x.reshape(-1, 2) @ W[:2, :2]).reshape(b, 4)
jnp.sin(x.T.reshape(-1)).reshape(4, b).T
(x.reshape(-1) + jnp.ones(4 * b)).reshape(b, 4)
jnp.repeat(x, 3, 0).reshape(b, 3, 4).sum(1)
x + jnp.tile(W[:1], (b, 1))
jnp.subtract(*jnp.split(jnp.concatenate([x, y]) @ W, 2))
jnp.asarray(W)[i[:, 0]] + jnp.take_along_axis(x, i, 1) + jax.nn.one_hot(i[:, 1], 4)
x * x[jnp.arange(b), i[:, 0]][:, None]
x[jnp.arange(b)[:, None], i]
x.at[jnp.arange(b), i[:, 0]].set(y[:, 0])
x.at[:, 1].add(y[:, 2])
vmap(lambda v, g: jax.ops.segment_sum(v, g, 4))(x, i)
vmap(lambda v, u, n: lax.dynamic_update_slice(v, u[:2], (n,)))(x, y, i[:, 0])
lax.dynamic_update_slice(x, lax.dynamic_slice(y, (0, 1), (b, 2)), (0, 2))
lax.reduce_window(x, 0.0, lax.add, (1, 3), (1, 1), "SAME")
lax.conv(x[:, None], W[None, :1, :3], (1,), "SAME")[:, 0]
jax.image.resize(x[:, :2], (b, 4), "linear") + jnp.fft.fft(y).real
lax.cond(jnp.sum(W) > 0, lambda: x, lambda: jnp.zeros_like(x))
vmap(lambda v: lax.cond(v[0] > 0, jnp.sin, jnp.cos, v))(x)
vmap(lambda r: lax.while_loop(lambda v: v.sum() > 1, lambda v: v / 2, r))(x)
lax.fori_loop(0, 3, lambda n, v: v.at[:, n].set(y[:, n] + v[:, 0]), jnp.zeros((b, 4)))
lax.scan(lambda h, v: (h / 2 + v, h), jnp.zeros(b), x.T)[1].T
lax.map(lambda v: v / (1 + abs(v).sum()), x)
jax.checkpoint(jax.nn.relu)(x) + jax.grad(lambda v: jnp.tanh(v @ W).sum())(y)
jnp.linalg.solve(jnp.tanh(x[:, None] * y[..., None]) + 9 * jnp.eye(4), y[..., None])[..., 0]
jnp.linalg.eigvalsh(jnp.tanh(x[:, None] * x[..., None]))
vmap(lambda n: jax.random.uniform(jax.random.fold_in(key(0), n), (4,)))(i[:, 0])
x + jax.random.normal(key(0), (4,))
jnp.searchsorted(jnp.sort(W[0]), x) + jnp.median(y, 1, keepdims=True)
(x.sum(), y)[1]
call_tf(lambda v: tf.nn.softmax(v @ W))(x)
"""
MIXED = """
x - x.mean(0)
x / jnp.maximum(1e3, abs(x).max())
x @ (x.T @ y)
(x @ y.T) @ x
x * (x[:, None, 0] * y[None, :, 0]).sum(1)[:, None]
x - x[0]
x - x[-1:]
x * b
x + jnp.arange(b)[:, None]
x + jnp.ones((b, 4)).sum(0)
x + lax.slice(jnp.asarray(W), (b % 4, 0), (b % 4 + 1, 4))
x + jnp.arange(4 * b).reshape(b, 4)
x + jax.random.normal(key(0), x.shape)
vmap(lambda k: jax.random.uniform(k, (4,)))(jax.random.split(key(0), b))
vmap(lambda n: jax.random.uniform(key(n, impl="rbg"), (4,)))(i[:, 0])
x[::-1]
jnp.roll(x, 1, 0)
jnp.sort(x, 0)
jnp.cumsum(x, 0)
jnp.fft.fft(x, axis=0).real
x[i[:, 0]]
x[jnp.arange(b) - 1]
x[jnp.arange(b) * 0]
x * x[i[:, 0], jnp.arange(b)][:, None]
x * jnp.asarray(W)[jnp.arange(b), i[:, 0]][:, None]
x.at[0].set(0)
x.at[i[:, 0]].add(y)
x.at[i[:, 0], jnp.arange(b)].add(y[:, 0])
jax.ops.segment_sum(x, i[:, 0], 100)[i[:, 0]]
lax.dynamic_update_slice(x, jnp.ones((1, 4)), (0, 0))
lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0)])
lax.pad(x, 0.0, [(0, 0, 0), (b, -b, 0)])
jnp.concatenate([x[1:], x[:1]])
jnp.concatenate([x, y]).reshape(b, 2, 4)[:, 0]
x.reshape(4, b).T
x.T.reshape(b, 4)
x.reshape((b, 4), order="F") + x.reshape(-1, order="F").reshape(b, 4)
(x.reshape(-1) + y.T.reshape(-1)).reshape(b, 4)
jnp.tile(x, (2, 1)).reshape(b, 2, 4).sum(1)
x + jnp.tile(W[:2], (b, 1)).reshape(2, b, 4)[0]
lax.reduce_window(x, 0.0, lax.add, (3, 1), (1, 1), "SAME")
lax.conv(x.T[:, None], W[None, :1, :3], (1,), "SAME")[:, 0].T
lax.cond(x.sum() > 0, lambda: x, lambda: y)
lax.cond(jnp.sum(W) > 0, lambda: x[::-1], lambda: y[::-1])
lax.while_loop(lambda v: v.max() > 1, lambda v: v / 2, x)
lax.fori_loop(0, b, lambda n, v: v + 1, x)
lax.fori_loop(0, 3, lambda n, v: (v[1], v[2], v[2][::-1]), (x, x, y))[0]
lax.scan(lambda h, v: (h + v, h), jnp.zeros(4), x)[1]
lax.map(lambda v: v + y[0], x)
lax.map(lambda n: x[n] + n, jnp.arange(b))
jax.checkpoint(lambda v: v - v.max(0))(x)
x @ jnp.linalg.inv(jnp.tanh(x.T @ x) + 9 * jnp.eye(4))
call_tf(lambda v: v - tf.reduce_mean(v, 0))(x)
"""


def lines(text):
    return text.strip().splitlines()


def mixing(fn, *inputs, **options):
    return mixing_in_program(TracedSignature("f", jax2tf.Signature(fn, inputs, **options)))


def program(*expressions):
    """Each expression takes the result of the one before as x, and the x before that as y."""

    def run(x, y, i):
        for expression in expressions:
            scope = SCOPE | {"x": x, "y": y, "i": i, "b": x.shape[0]}
            x, y = jnp.clip(eval(expression, scope), -9, 9).astype("float32"), x
        return x

    return run


def assert_rows_apart(fn, *arguments):
    """Joined, in any order, rows get the answers that they get alone."""
    call = lambda rows: np.asarray(fn(*(x[rows] for x in arguments)))
    alone = np.concatenate([call([row]) for row in range(3)])
    for order in ([0, 1, 2], [2, 0, 1], [1, 1, 0]):
        if alone.dtype.kind == "f":
            np.testing.assert_allclose(call(order), alone[order], 1e-4, 1e-4)
        else:
            np.testing.assert_array_equal(call(order), alone[order])


@pytest.mark.parametrize("expression", lines(APART))
def test_rows_are_proved_apart(expression):
    assert mixing(program(expression), ROWS, ROWS, IDS) is None


@pytest.mark.parametrize("expression", lines(MIXED))
def test_mixed_rows_are_not(expression):
    assert re.match(r"[\w-]+ (at|in) ", mixing(program(expression), ROWS, ROWS, IDS))


def shuffle(rng):
    """An expression that changes the layout, works along some axis, and changes the layout back."""
    layouts = [
        "(b, 4)",
        "(4, b)",
        "(b, 2, 2)",
        "(2, b, 2)",
        "(2, 2, b)",
        "(2 * b, 2)",
        "(2, 2 * b)",
    ]
    layout = rng.choice([*layouts, "(4 * b,)"])
    axis = rng.randrange(len(eval(layout, {"b": 1})))
    work = rng.choice(["jnp.cumsum(v, {})", "jnp.flip(v, {})", "v - v.max({}, keepdims=True)"])
    work = rng.choice([work.format(axis), "v * u", "jnp.maximum(v, u)"])
    enter = lambda name: rng.choice([name, f"{name}.T"]) + f".reshape{layout}"
    leave = rng.choice([".reshape(b, 4)", ".reshape(4, b).T", ".T.reshape(b, 4)"])
    return f"(lambda v, u: {work})({enter('x')}, {enter('y')}){leave}"


def assert_sound(expressions, seed):
    """Returns whether the program was proved."""
    fn = program(*expressions)
    if mixing(fn, ROWS, ROWS, IDS):
        return False
    ids = np.random.default_rng(seed).integers(0, 4, (3, 4), np.int32)
    assert_rows_apart(jax.jit(fn), floats(3, 4, seed=seed), floats(3, 4, seed=seed + 1), ids)
    return True


@pytest.mark.slow
def test_what_is_proved_of_random_programs_holds():
    rng, steps = random.Random(0), lines(APART)
    rng.shuffle(steps)
    proved = []
    for seed, start in enumerate(range(0, len(steps), 4)):
        chain = steps[start : start + 4]
        proved.append(assert_sound(chain, seed))
        chain.insert(rng.randrange(len(chain)), rng.choice([*lines(MIXED), shuffle(rng)]))
        assert_sound(chain, seed)
    assert all(proved)


def test_what_is_proved_of_random_layouts_holds():
    rng = random.Random(0)
    assert 10 < sum(assert_sound([shuffle(rng)], seed) for seed in range(120)) < 100


def test_the_reason_names_the_op_and_the_line():
    def centre(x):
        return x - tf.reduce_mean(x, 0)

    line = f"test_independence.py:{centre.__code__.co_firstlineno + 1} combines"
    assert re.match(f"Mean in preprocess at .*{line}", mixing(jnp.sin, ROWS, preprocess=centre))
    assert re.match(r"rev at .*test_independence.py:\d+ ", mixing(lambda x: jnp.flip(x), ROWS))


def test_inputs_that_are_not_rows():
    scale, table = tf.TensorSpec([]), tf.TensorSpec([None, 4])
    assert mixing(lambda x, s: x * s, ROWS, scale) is None
    by_table = lambda x, table: x + table.sum(0)
    assert "leading sizes" in mixing(by_table, ROWS, table, polymorphic_shapes=["b, _", "n, _"])
    assert "'batch <= 8'" in mixing(jnp.sin, ROWS, polymorphic_constraints=["batch <= 8"])
    assert "'batch >= 2'" in mixing(jnp.sin, ROWS, polymorphic_constraints=["batch >= 2"])
    assert mixing(jnp.sin, ROWS, polymorphic_constraints=["batch >= 1"]) is None


def test_a_merged_length_may_be_open():
    merged = lambda x: (x.reshape(-1, 4) @ W).reshape(x.shape)
    assert mixing(merged, tf.TensorSpec([None, None, 4])) is None


SEQUENCES, IMAGES = tf.TensorSpec([None, 6, 4]), tf.TensorSpec([None, 8, 8, 4])


@pytest.mark.parametrize(
    ("module", "spec"),
    [
        (nn.MultiHeadDotProductAttention(2), SEQUENCES),
        (nn.Bidirectional(nn.RNN(nn.LSTMCell(3)), nn.RNN(nn.GRUCell(3))), SEQUENCES),
        (nn.Sequential([nn.Conv(4, (3, 3)), nn.GroupNorm(2), nn.ConvTranspose(2, (2, 2))]), IMAGES),
        (nn.Sequential([nn.Embed(9, 4), nn.LayerNorm(), nn.BatchNorm(True)]), IDS),
    ],
)
def test_linen(module, spec):
    example = jnp.zeros((1, *spec.shape[1:]), spec.dtype.name)
    shapes = jax.eval_shape(module.init, jax.random.key(0), example)
    params = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)
    assert mixing(module.apply, spec, params=params) is None


def test_equinox():
    attention = eqx.nn.MultiheadAttention(2, 4, key=jax.random.key(0))
    assert mixing(jax.vmap(lambda x: attention(x, x, x)), SEQUENCES) is None


def table():
    pairs = tf.lookup.KeyValueTensorInitializer(["a", "b"], tf.constant([0, 1], tf.int64))
    return tf.lookup.StaticVocabularyTable(pairs, 3)


def record(number):
    example = tf.train.Example()
    example.features.feature["f"].float_list.value.append(number)
    example.features.feature["v"].float_list.value.extend(range(number))
    return example.SerializeToString()


def png(side):
    return tf.io.encode_png(np.full((side, 5, 3), side, np.uint8)).numpy()


# Expressions in one of these, by its name.
TENSORS = {
    "x": floats(3, 4),
    "text": np.array([b"a b", b"c", b"b a a b c"], object),
    "files": np.array([png(side) for side in (2, 3, 4)], object),
    "records": np.array([record(number) for number in (1, 2, 3)], object),
}
TF_APART = """
tf.nn.softmax(tf.nn.bias_add(x @ W, W[0])) * W[:1] / tf.norm(x, axis=1, keepdims=True)
tf.gather(W, tf.argmax(x, 1)) + tf.one_hot(tf.argmin(x, -1), 4) + tf.math.top_k(x, 4)[0]
tf.gather(x, tf.argsort(x), batch_dims=1) + tf.sort(x) + tf.gather(x, [3, 2, 1, 0], axis=1)
tf.strings.to_number(tf.strings.join([tf.as_string(x), "1"]))
tf.concat([x[:, 1:], tf.ones([tf.shape(x)[0], 1])], 1) + x[..., ::-1] + x[:, 0, None]
tf.transpose(tf.cumsum(tf.transpose(x))) + tf.reduce_sum(tf.stack([x, x]), 0)
tf.pad(x, [[0, 0], [1, 1]]) + tf.tile(tf.split(x, 2, 1)[0], [1, 3])
tf.squeeze(tf.expand_dims(x, 0), 0) + tf.broadcast_to(W[0], tf.shape(x))
tf.reshape(tf.sin(tf.reshape(x, [-1])), tf.shape(x))
tf.reshape(tf.image.resize(tf.reshape(x, [-1, 2, 2, 1]), [3, 3]), [tf.shape(x)[0], -1])
tf.image.rgb_to_grayscale(tf.image.grayscale_to_rgb(tf.reshape(x, [-1, 2, 2, 1])))
tf.image.resize_with_crop_or_pad(tf.image.resize_with_pad(x[..., None, None], 5, 5), 2, 6)
tf.nn.softmax(tf.reshape(x, [-1, 2, 2]), 1)
tf.image.per_image_standardization(tf.reshape(x, [-1, 2, 2, 1]))
tf.einsum("bi,ij->bj", x, W) + tf.einsum("...i,ij->...j", x, W)
tf.function(lambda v: tf.where(v > 0, v, 0.0))(x) / tf.cast(tf.shape(x)[1], "float32")
tf.cond(tf.reduce_sum(W) > 0, lambda: x, lambda: -x)
tf.while_loop(lambda n, v: n < 3, lambda n, v: (n + 1, v @ W), (0, x))[1]
tf.map_fn(lambda row: row / tf.reduce_max(row), x)
TABLE.lookup(tf.strings.lower(text))
tf.strings.to_hash_bucket_fast(tf.strings.substr(tf.strings.regex_replace(text, "a", ""), 0, 2), 9)
TABLE.lookup(tf.strings.split(text)).to_tensor(shape=[None, 4])
TABLE.lookup(tf.strings.split(text, " ").to_tensor("", shape=[None, 4]))
tf.strings.unicode_decode(text, "UTF-8").to_tensor(shape=[None, 4])
TABLE.lookup(tf.strings.split(text)[:, :2].to_tensor(shape=[None, 3]))
x + tf.repeat(W[:1], tf.shape(x)[0], 0)
tf.io.decode_raw(text, tf.uint8, fixed_length=4)
tf.map_fn(lambda f: tf.image.resize(tf.io.decode_png(f, 3), [2, 2]), files, "float32")
imagenet.decode(files)
tf.io.parse_example(records, {"f": tf.io.FixedLenFeature([1], "float32")})["f"]
tf.io.parse_example(records, {"v": tf.io.RaggedFeature("float32")})["v"].to_tensor(shape=[None, 2])
"""
TF_MIXED = """
x - tf.reduce_max(x)
tf.nn.softmax(x, 0)
tf.nn.softmax(x[:, 0])
tf.nn.softmax(tf.reshape(x, [-1, 2, 2]), 0)
x + tf.tensordot(x[:, 0], x, 1)
tf.math.top_k(x[:, 0], tf.shape(x)[0])[0]
tf.cumsum(x, -2)
x[::-1]
x - x[0]
x + x[:1]
x[:, 0] + W[0]
tf.reduce_sum(x[:, :1] * x[:, 0], 1)
tf.roll(x, 1, 0)
tf.pad(x, [[1, 0], [0, 0]])[:-1]
tf.concat([x, x], 0)
tf.reshape(x, [-1, 2])
tf.reshape(x, [-1, 8])
tf.reshape(tf.transpose(x), tf.shape(x))
tf.transpose(tf.reshape(x, [4, -1]))
tf.gather(x, tf.argmax(x, 1))
tf.matmul(x, x, transpose_b=True) @ x
x @ tf.einsum("bi,bj->ij", x, x)
x * tf.cast(tf.shape(x)[0], "float32")
x * tf.cast(tf.size(x), "float32")
tf.range(tf.shape(x)[0])
x + tf.random.normal([4])
tf.boolean_mask(x, x[:, 0] > 0)
tf.cond(tf.reduce_sum(x) > 0, lambda: x, lambda: -x)
tf.while_loop(lambda v: tf.reduce_max(v) > 1, lambda v: (v / 2,), (x,))[0]
tf.function(lambda v: v - tf.reduce_mean(v, 0))(x)
tf.scan(tf.add, x)
tf.map_fn(lambda row: row + x[0], x)
tf.map_fn(lambda row: row + tf.random.normal([]), x)
tf.repeat(W[:2], tf.shape(x)[0], 0)[::2]
tf.unique(text)[1]
TABLE.lookup(tf.strings.split(text)[:, :2].to_tensor())
TABLE.lookup(tf.strings.split(text)[:, : tf.shape(text)[0]].to_tensor(shape=[None, 3]))
TABLE.lookup(tf.strings.split(text)[:2].to_tensor(shape=[None, 3]))
TABLE.lookup(tf.strings.split(text).to_tensor())
TABLE.lookup(tf.strings.split(text)).to_tensor(shape=[2, 4])
tf.strings.unicode_decode(text, "UTF-8").to_tensor()
tf.reshape(tf.io.decode_raw(text, tf.uint8), [-1, 4])
tf.map_fn(lambda f: tf.io.decode_png(f, 3), files, "uint8")
tf.sparse.to_dense(tf.io.parse_example(records, {"v": tf.io.VarLenFeature("float32")})["v"])
tf.io.parse_example(records, {"v": tf.io.FixedLenSequenceFeature([], "float32", True)})["v"]
"""


def stage(expression):
    """The function, its input's spec, and rows for it."""
    name = next(name for name in TENSORS if re.search(rf"\b{name}\b", expression))
    rows, scope = TENSORS[name], SCOPE | {"TABLE": table(), "imagenet": imagenet}
    fn = tf.autograph.experimental.do_not_convert(lambda v: eval(expression, scope | {name: v}))
    return fn, tf.TensorSpec([None, *rows.shape[1:]], tf.constant(rows).dtype), rows


@pytest.mark.parametrize("expression", lines(TF_APART))
def test_a_stage_is_proved_and_keeps_rows_apart(expression):
    fn, spec, rows = stage(expression)
    assert mixing(lambda x: x, spec, preprocess=fn) is None
    assert_rows_apart(tf.function(fn, [spec]), rows)


@pytest.mark.parametrize("expression", lines(TF_MIXED))
def test_a_stage_that_mixes_rows_is_not(expression):
    fn, spec, _ = stage(expression)
    assert mixing(lambda x: x, spec, preprocess=fn)
    if spec == ROWS:
        assert mixing(lambda x: x, spec, postprocess=fn)


def test_an_output_without_rows_cannot_be_split():
    after = lambda y: {"y": y, "names": tf.constant(["a", "b"])}
    assert "'names' does not have one row" in mixing(jnp.sin, ROWS, postprocess=after)


def test_a_stage_that_fixes_the_batch_size():
    assert "one batch size" in mixing(
        jnp.sin, ROWS, postprocess=lambda y: tf.ensure_shape(y, [1, 4])
    )


def test_a_stage_that_advances_an_iterator_joins_the_rows():
    steps = iter(tf.data.Dataset.from_tensors(1.0).repeat())
    assert "state" in mixing(jnp.sin, ROWS, preprocess=lambda x: x + steps.get_next())
