"""The ways in which people write a call of `save`."""

import collections
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from tests.support.saving import ROWS, X, assert_same, floats, reloaded

SEQUENCE = tf.TensorSpec([None, None])
POSITIONS = floats(11, 3)


def test_a_mask_has_the_length_of_its_tokens_which_fit_their_position_table(tmp_path):
    def pool(positions, tokens, mask, weights, other):
        hidden = jnp.where(mask > 0, tokens, weights)[..., None]
        hidden += positions[2 : tokens.shape[1] + 2]
        return hidden.sum(1) + other.sum(1, keepdims=True)

    model = reloaded(tmp_path, pool, [SEQUENCE] * 4, POSITIONS)
    args = [*floats(3, 2, 9), floats(2, 20)]
    assert_same(model(*args), pool(POSITIONS, *args))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"mask.* has shape"):
        model(args[0], args[1][:, :1], *args[2:])
    with pytest.raises(tf.errors.InvalidArgumentError, match="<= 11"):
        model(*floats(4, 2, 10))


def test_an_einsum_joins_the_sizes_of_one_letter(tmp_path):
    fn = lambda scores, mask: jnp.einsum("bkq,bk->bq", scores, mask)
    model = reloaded(tmp_path, fn, [tf.TensorSpec([None] * 3), SEQUENCE])
    assert_same(model(floats(2, 3, 5), floats(2, 3)), fn(floats(2, 3, 5), floats(2, 3)))


@pytest.mark.parametrize(
    "fn", [lambda x, y: x @ y.T, jax.jit(jnp.multiply), lambda x, y: jnp.concatenate([x, y])]
)
def test_sizes_that_must_be_equal_become_one_whatever_jax_calls_the_error(tmp_path, fn):
    model, (x, y) = reloaded(tmp_path, fn, [SEQUENCE] * 2), floats(2, 3, 5)
    assert_same(model(x, y), fn(x, y))
    with pytest.raises(tf.errors.InvalidArgumentError, match="has shape"):
        model(x, y[:, :4])


def test_sizes_that_the_author_named_stay_apart(tmp_path):
    with pytest.raises(jax2tf.ShapeError, match="give equal sizes one name"):
        jax2tf.save(tmp_path, jnp.add, [SEQUENCE] * 2, polymorphic_shapes=["b, n", "b, m"])


def test_inputs_as_jax_describes_them(tmp_path):
    fn = lambda x, key: x.reshape(-1, 2)[:2] + jax.random.normal(key, (2,))
    shape = jax.export.symbolic_shape("2*n", constraints=["n >= 2"])
    key = jax.random.key(1)
    model = reloaded(tmp_path, fn, [jax.ShapeDtypeStruct(shape, np.float32), key])
    words = np.asarray(jax.random.key_data(key))
    assert_same(model(floats(6), words), fn(floats(6), key))
    with pytest.raises(tf.errors.InvalidArgumentError, match="n >= 2"):
        model(floats(2), words)


def test_an_image_decoder_needs_no_examples(tmp_path):
    decode = lambda file: tf.io.decode_png(file, channels=3)
    model = reloaded(tmp_path, jnp.max, [tf.TensorSpec([], tf.string)], preprocess=decode)
    assert model(tf.io.encode_png(np.full((2, 5, 3), 7, np.uint8))) == 7


def test_numpy_numbers_digits_lists_and_generators(tmp_path):
    thresholds = gc.get_threshold()
    report = jax2tf.save(
        tmp_path,
        {"sin": jnp.sin, "cos": jnp.cos},
        [ROWS],
        examples=([x] for x in [X]),
        version=np.int64(3),
        batch_buckets=2 ** np.arange(2),
    )
    assert report.path == tmp_path / "3"
    assert jax2tf.save(tmp_path, jnp.sin, [X], version="7").path == tmp_path / "7"
    assert gc.get_threshold() == thresholds


def test_a_loaded_model_is_not_traced_for_each_shape(tmp_path):
    fn = lambda x, more: x + more["a"][0] * more["b"]
    vector = tf.TensorSpec([None])
    model = reloaded(tmp_path, fn, [vector, {"a": (vector,), "b": tf.TensorSpec([])}])
    for size in range(1, 6):
        x, more = floats(size), {"a": (floats(size, seed=1),), "b": 2}
        assert_same(model(x, more), fn(x, more))
        assert_same(model(more=more, x=tf.constant(x)), fn(x, more))
        assert_same(model(x.tolist(), more=more), fn(x, more))
        assert_same(model(tf.Variable(x), more), fn(x, more))
    assert model.__call__.experimental_get_tracing_count() == 1


def test_an_argument_that_is_none_or_a_named_tuple(tmp_path):
    Pair = collections.namedtuple("Pair", "left right")
    fn = lambda pair, mask, more: pair.left - pair.right + more["x"]
    model = reloaded(tmp_path, fn, [Pair(ROWS, ROWS), None, {"x": ROWS, "y": None}])
    for x in X, X[:2], X[:1]:
        assert_same(model(Pair(x, -x), None, {"x": x, "y": None}), 3 * x)
    assert model.__call__.experimental_get_tracing_count() == 1
    assert_same(jax2tf.load(tmp_path)(Pair(X, -X), None, {"x": X, "y": None}), 3 * X)


def test_awkward_names_of_inputs(tmp_path):
    names = ["name", "args", "kwargs", "Self", "unknown", "a.b", "c/d", "1st", "e-f", "Identity"]
    fn = lambda *args: jnp.stack(args)
    model = reloaded(tmp_path, fn, [tf.TensorSpec([], name=name) for name in names])
    values = floats(len(names))
    assert_same(model(*values), values)
    named = dict(zip(names, map(tf.constant, values)))
    assert_same(model.signatures["serving_default"](**named), values)


def test_awkward_names_of_arguments(tmp_path):
    fn = lambda cls, _x, größe, name, args: jnp.stack([cls, _x, größe, name, args])
    model, values = reloaded(tmp_path, fn, [tf.TensorSpec([])] * 5), floats(5)
    assert_same(model(**dict(zip(["cls", "_x", "größe", "name", "args"], values))), values)


def test_an_argument_named_self(tmp_path):
    fn = lambda self: -self
    with pytest.raises(jax2tf.ModelError, match=r"input 'self'.*another name"):
        jax2tf.save(tmp_path, fn, [ROWS])
    assert_same(reloaded(tmp_path, fn, [tf.TensorSpec([None, 4], name="x")])(X), -X)


def test_sizes_are_checked_under_jit_compile(tmp_path):
    model = reloaded(tmp_path, jnp.add, [ROWS, ROWS])
    compiled = tf.function(lambda x, y: model(x, y), jit_compile=True, autograph=False)
    assert_same(compiled(X, X), 2 * X)
    with pytest.raises(ValueError, match="input_shapes_do_not_fit"):
        compiled(X, X[:1])
