"""Unknown sizes, empty batches, the errors for wrong shapes, and malformed specifications."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from jax2tf._base.shapes import check_shapes, symbolic_shapes
from tests.jax2tf.helpers import Spec, assert_close, gradient, jax_gradient, reloaded, staged
from tests.support.arrays import normal


def attend(tokens, memory):
    return jnp.einsum("bqd,bkd->bqk", tokens, memory).reshape(tokens.shape[0], -1)


def test_unknown_sizes_need_no_specs(backend):
    fn = staged(jax2tf.convert(attend, backend=backend), *[Spec([None, None, 2])] * 2)
    for batch, queries, keys in (2, 3, 4), (1, 1, 5):
        args = normal(batch, queries, 2), normal(batch, keys, 2)
        assert_close(fn(*args), attend(*args))


def test_an_unknown_rank_needs_a_spec():
    with pytest.raises(jax2tf.ShapeError, match="input 'x' has an unknown rank"):
        staged(jax2tf.convert(lambda x: x), Spec(None))(1.0)
    fn = staged(jax2tf.convert(lambda x: x.T, polymorphic_shapes="n, 2"), Spec(None))
    assert_close(fn(normal(3, 2)), normal(3, 2).T)
    for wrong in normal(2), normal(3, 2, 1), normal(2, 3):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"the model expects \(n, 2\)"):
            fn(wrong)


def test_an_empty_batch(backend, tmp_path):
    def layer(x):
        y = jax.nn.softmax(x @ normal(3, 4))
        return y.reshape(-1, 2), y.sum(0)

    fn, x = jax2tf.convert(layer, backend=backend, polymorphic_shapes="b, 3"), normal(0, 3)
    for run in fn, reloaded(tmp_path, fn, Spec([None, 3])):
        assert_close(tuple(run(x)), jax.jit(layer)(x))
        assert_close(gradient(run)(x), x)


def test_indexing_an_empty_batch():
    def pick(x, at):
        return x[jnp.arange(x.shape[0]), at] + jax.vmap(lambda row, i: row[i])(x, at)

    converted = jax2tf.convert(pick)
    both = lambda x, at: (converted(x, at), gradient(converted)(x, at)[0])
    fn = staged(both, Spec([None, 3, None]), Spec([None], tf.int32))
    for rows in 0, 2:
        args = normal(rows, 3, 4), np.arange(rows, dtype=np.int32)
        assert_close(fn(*args), (jax.jit(pick)(*args), jax_gradient(pick)(*args)))


def test_constraints_hold_in_a_saved_model_and_its_gradient(backend, tmp_path):
    top = lambda scores: jax.lax.top_k(scores, 3)[0] ** 2
    fn = jax2tf.convert(
        top, backend=backend, polymorphic_shapes="n", polymorphic_constraints="n >= 3"
    )
    loaded = reloaded(tmp_path, fn, Spec([None]))
    assert_close(gradient(loaded)(normal(5)), jax_gradient(top)(normal(5)))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"`scores`.*\[2\].*constraint n >= 3"):
        loaded(normal(2))


def test_a_wrong_shape_is_told_in_the_users_names_and_then_in_jaxs(backend):
    fn = jax2tf.convert(lambda x, extra: x, backend=backend, polymorphic_shapes="b, 2")
    with pytest.raises(jax2tf.ShapeError) as error:
        fn(normal(3, 2), {"mask": normal(4, 2)})
    assert str(error.value).startswith(
        "input 'extra['mask']' has shape (4, 2), but the model expects (b, 2)."
    )
    _, by_jax = str(error.value).splitlines()
    assert by_jax.startswith("Input shapes do not match the polymorphic shapes specification.")
    in_graph = staged(fn, Spec([None, 2]), Spec([None, 2]))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"`extra`.*\[4 2\].*\(b, 2\)"):
        in_graph(normal(3, 2), normal(4, 2))


def test_computed_sizes_are_checked_at_run_time(backend):
    fn = jax2tf.convert(lambda x: x.reshape(2, -1), backend=backend, polymorphic_shapes="2*n")
    fn = staged(fn, Spec([None]))
    assert_close(fn(normal(6)), normal(6).reshape(2, 3))
    with pytest.raises(tf.errors.InvalidArgumentError, match="Division had a remainder"):
        fn(normal(5))


def test_too_few_sizes_in_a_spec():
    with pytest.raises(jax2tf.ShapeError, match=r"input 'x' has shape \(2, 3\).*ranks differ"):
        jax2tf.convert(lambda x: x, polymorphic_shapes="b")(normal(2, 3))


def test_an_xla_region_learns_sizes_that_its_operands_do_not_tell():
    export = jax.export.export(jax.jit(lambda x: x * x.shape[0]))
    inner = export(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32))
    fn = lambda x: inner.call(x.reshape(-1)) + 1
    converted = staged(jax2tf.convert(fn, backend="auto"), Spec([None, None]))
    assert_close(converted(normal(2, 3)), normal(2, 3).reshape(-1) * 6 + 1)


@pytest.mark.parametrize("spec", [" b ,\t3 ", "b,\r\n3\r\n", "( b, 3, )", "größe, 3", "b, _"])
def test_spacing_does_not_matter(spec):
    (shape,) = symbolic_shapes(["x"], [(None, 3)], [spec])
    assert jax.export.is_symbolic_dim(shape[0]) and shape[1] == 3


@pytest.mark.parametrize(
    "spec", ["b^99^99^99", "b^1000000", "(" * 400 + "b", "max(" * 200, "b, " * 10**5, "9" * 5000]
)
def test_oversized_specs_are_refused(spec):
    with pytest.raises(jax2tf.ShapeError) as error:
        symbolic_shapes(["x"], [(4,)], [spec])
    assert len(str(error.value)) < 3000


_TOKENS = [
    *"ab_0123,,,()+-*^% \n\0\\'\"#.=é\ufeff",
    *("...", "//", ">=", "<=", "==", "None", "1e3", "0x1", "99999999999999999999", "9", "99"),
    *("mod(", "floordiv(", "max(", "min(", "non_negative(", "a, 0)", "b, 2)"),
]


def test_random_specs_work_or_raise_a_shape_error():
    rng, accepted = random.Random(0), 0
    text = lambda: "".join(rng.choices(_TOKENS, k=rng.randint(0, 6)))
    for _ in range(3000):
        spec = rng.choice([text(), f"a, {text()}", "a, b"])
        constraints = [f"{text()} >= {text()}", f"a{text()}"][: rng.choice([0, 0, 1, 2])]
        try:
            (shape,) = symbolic_shapes(["x"], [(4, 6)], [spec], constraints)
            check_shapes(["x"], [jax.core.ShapedArray(shape, np.float32)], [Spec([4, 6])])
            accepted += 1
        except jax2tf.ShapeError:
            pass
    assert 100 < accepted < 2000


def test_two_placeholders_share_a_size(backend):
    shapes = {"polymorphic_shapes": ["n", "m"], "polymorphic_constraints": ["m == n"]}
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        a, b = (tf.compat.v1.placeholder(tf.float32, [None]) for _ in "ab")
        for options in {}, shapes:
            total = jax2tf.convert(jnp.add, backend=backend, **options)(a, b)
            assert session.run(total, {a: [1, 2], b: [3, 4]}).tolist() == [4, 6]
            with pytest.raises(tf.errors.InvalidArgumentError, match="has shape"):
                session.run(total, {a: [1], b: [3, 4]})


def test_sizes_are_checked_under_jit_compile(backend):
    add = jax2tf.convert(jnp.add, backend=backend)
    compiled = tf.function(add, [Spec([None])] * 2, jit_compile=True)
    assert compiled(tf.ones(2), tf.ones(2)).numpy().tolist() == [2, 2]
    with pytest.raises(tf.errors.InvalidArgumentError, match="input_shapes_do_not_fit"):
        compiled(tf.ones(1), tf.ones(3))
