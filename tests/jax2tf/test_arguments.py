"""What a converted function takes: static values, names, containers, dtypes and integers."""

import functools
import inspect

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from tests.jax2tf.helpers import Spec, assert_close, gradient, operations, reloaded, staged
from tests.support.arrays import normal


def pool(x, how="sum", axis=0, *, negate=False, activation=jnp.tanh, mask=None):
    y = activation(getattr(jnp, how)(x if mask is None else x * mask, axis))
    return -y if negate else y


def test_bools_strings_and_none_are_static(mode):
    fn, x = mode(jax2tf.convert(pool)), normal(2, 3)
    for options in {}, {"how": "max"}, {"negate": True, "mask": normal(3)}:
        assert_close(fn(x, **options), pool(x, **options))


def test_save_needs_no_annotation_to_resolve(tmp_path):
    def double(x: OnlyForTypeCheckers):  # noqa: F821
        return 2 * x

    assert "x" in jax2tf.save(tmp_path, double, [Spec([])]).signatures["serving_default"].inputs


def test_defaults_survive_a_save(tmp_path):
    loaded = reloaded(tmp_path, jax2tf.convert(pool), Spec([None, 3]))
    assert_close(loaded(normal(2, 3)), pool(normal(2, 3)))
    signature = tf.saved_model.load(str(tmp_path)).signatures["serving_default"]
    assert list(signature.structured_input_signature[1]) == ["x"]


def test_an_argument_after_an_omitted_one():
    fn = lambda x, count=2, shift=0.0: x[:count] + shift
    converted = staged(jax2tf.convert(fn, polymorphic_shapes=["3"]))
    assert_close(converted(normal(3), shift=tf.constant(1.0)), normal(3)[:2] + 1)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.vmap, functools.partial])
def test_names_are_kept(wrap):
    def total(price, count):
        """Adds up."""
        return price * count

    fn = jax2tf.convert(wrap(total))
    assert fn.__name__ == "total"
    assert list(inspect.signature(fn).parameters)[:2] == ["price", "count"]
    placeholders = operations(fn, Spec([2]), Spec([2]), of_type="Placeholder")
    assert [op.name for op in placeholders] == ["price", "count"]


def test_specs_follow_arguments_passed_by_keyword(mode):
    seen = []
    fn = lambda rows, scale: seen.append(str(rows.shape)) or rows * scale
    converted = mode(jax2tf.convert(fn, polymorphic_shapes=["n"]))
    assert_close(converted(scale=tf.constant(2.0), rows=normal(3)), normal(3) * 2)
    assert seen == ["(n,)"]


def test_containers_that_tf_module_wrapped():
    plain = {"b": [normal(2), (normal(1), normal(3))], "a": {"w": normal(2, seed=1)}}
    holder = tf.Module()
    holder.params = jax.tree.map(tf.Variable, plain)
    holder.specs = ["...", {"a": "_", "b": None}]
    fn = jax2tf.convert(lambda p, q: jax.tree.map(jnp.add, p, q), polymorphic_shapes=holder.specs)
    assert_close(staged(lambda: fn(holder.params, plain))(), jax.tree.map(lambda x: 2 * x, plain))


def test_a_callable_object_is_read_when_it_is_converted():
    class Scale:
        __hash__ = None
        factor = 2.0

        def __call__(self, x):
            return x * self.factor

    layer = Scale()
    assert jax2tf.convert(layer)(1.0) == 2
    layer.factor = 3.0
    assert jax2tf.convert(layer)(1.0) == 3


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.uint8])
def test_python_scalars_are_weakly_typed(dtype, backend):
    fn = lambda x, y: x * y
    x = np.arange(3).astype(dtype)
    for scalar in 2, 0.5:
        assert_close(jax2tf.convert(fn, backend=backend)(x, scalar), jax.jit(fn)(x, scalar))


@pytest.mark.parametrize(
    "name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4", "uint16", "complex64"]
)
def test_dtypes(name, backend):
    x = np.arange(4).astype(getattr(jnp, name))
    fn = lambda x: (x[::-1], x.astype(jnp.complex64) * 2, jnp.ones(2).astype(x.dtype))
    converted = jax2tf.convert(fn, backend=backend)
    assert_close(converted(x), jax.jit(fn)(x))
    assert_close(staged(converted)(tf.constant(x)), jax.jit(fn)(x))


def test_dtypes_that_tensorflow_cannot_carry():
    fn = jax2tf.convert(lambda x: x)
    with pytest.raises(TypeError, match="TensorFlow has no type for an array of float8_e3m4"):
        fn(np.ones(2, jnp.float8_e3m4))
    with pytest.raises(jax2tf.ConversionError, match="jit_compile=True garbles int4"):
        staged(fn, jit_compile=True)(np.ones(2, jnp.int4))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_typed_keys_go_in_and_come_out(impl, backend):
    def draw(key, x):
        return jax.random.split(key), x * jax.random.normal(key, x.shape)

    key, x = jax.random.key(3, impl=impl), normal(3)
    fn = jax2tf.convert(draw, backend=backend, polymorphic_shapes=[None, "_"])
    assert_close(fn(key, x), draw(key, x))
    assert_close(staged(gradient(lambda x: fn(key, x)[1]))(x), jax.random.normal(key, (3,)))


def test_float0_goes_in():
    fn = jax2tf.convert(lambda n, t: jax.jvp(lambda n: n * 2.0, (n,), (t,)))
    assert_close(fn(np.int32(2), np.zeros((), jax.dtypes.float0)), (np.float32(4), np.float32(0)))


@pytest.mark.parametrize("value", [2**40 + 1, np.int64(-(2**31) - 1), np.uint64([1, 2**32])])
def test_wide_integers_raise(value):
    with pytest.raises(OverflowError, match=r"input 'count' holds an integer that does not fit"):
        jax2tf.convert(lambda count: count)(value)


def test_wide_integers_raise_in_a_saved_graph(backend, tmp_path):
    fn = jax2tf.convert(lambda ids: ids + 1, backend=backend)
    loaded = reloaded(tmp_path, fn, Spec([None], tf.int64))
    assert_close(loaded(np.int64([-(2**31), 5])), np.int32([1 - 2**31, 6]))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"input `ids`.*does not fit int32"):
        loaded(np.int64([2**31]))
    with jax.enable_x64():
        assert fn(np.int64(2**40)) == 2**40 + 1


def test_invalid_arguments_are_named():
    fn = jax2tf.convert(lambda batch: 0)
    for value in b"text", np.array(["text"]), tf.ragged.constant([[1], []]):
        with pytest.raises(TypeError, match=r"Argument 'batch\['a'\]\[1\]' of type"):
            fn({"a": [1.0, value]})


def test_choosing_a_back_end():
    types = lambda **k: {op.type for op in operations(jax2tf.convert(jnp.sin, **k), Spec([]))}
    assert "XlaCallModule" in types() & types(native_serialization=False)
    assert "Sin" in types(enable_xla=False) & types(backend="tf") & types(backend="auto")
    with pytest.raises(ValueError, match="backend must be one of"):
        types(backend="fastest")
    with pytest.raises(ValueError, match="enable_xla=False means"):
        types(backend="xla", enable_xla=False)
