"""Python code that branches on an open size is refused, unless the branch changes nothing."""

import collections
import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from tests.support.saving import assert_same, floats, reloaded

OPEN = tf.TensorSpec([None, None])


@pytest.mark.parametrize(
    "condition",
    [
        lambda x: x.shape[1] == 1,
        lambda x: x.shape[1] != 1234,
        lambda x: x.shape[1] == 2.0,
        lambda x: x.shape[0] > 0,
        lambda x: x.shape[1] < 1,
        lambda x: bool(x.shape[1] % 2),
        lambda x: x.shape[1] % 7 == 6,
        lambda x: not x.size,
        lambda x: x.shape == (2, 2) or x.shape[:1] == (2,),
        lambda x: x.shape[0] == x.shape[1],
        lambda x: x.shape[1] == 7 and x.shape[0] == 5,
        lambda x: (x.shape[1] == 7) & (x.shape[0] == 0),
        lambda x: x.shape[1] in (2, 4),
        lambda x: x.shape[1] in {2, 4},
        lambda x: {512: True}.get(x.shape[1]),
        lambda x: collections.defaultdict(bool, {(512,): True})[x.shape[1:]],
        lambda x: np.array_equal(x.shape[1:], [4]),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_branch_is_refused_at_its_line(tmp_path, condition, wrap):
    fn = wrap(lambda x: jnp.minimum(x, 100) if condition(x) else x)  # no example shows this
    line = condition.__code__.co_firstlineno
    with pytest.raises(jax2tf.ShapeError, match=rf"test_size_branches.py:{line} .* open size"):
        jax2tf.save(tmp_path, fn, [OPEN])


@functools.cache
def scale(length):
    return 2.0 if length == 1 else 1.0


def squeezes(x):
    try:
        return x.squeeze(1) * 2
    except ValueError:
        return x.mean(1)


@jax.custom_vjp
def in_backward_rule(x):
    return x


@jax.custom_jvp
def in_forward_rule(x):
    return x


in_backward_rule.defvjp(lambda x: (x, None), lambda _, g: (g * 2 if g.shape[1] == 1 else g,))
in_forward_rule.defjvps(lambda tangent, y, x: -tangent if x.shape[0] == 1 else tangent)


def converted(fn, **options):
    function = tf.function(jax2tf.convert(fn, **options), autograph=False)
    return function.get_concrete_function(OPEN)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * 2 if x.shape[0] == 1 else x,
        lambda x: x * scale(x.shape[1]),
        squeezes,
        jax.jit(in_backward_rule),
        in_forward_rule,
    ],
)
def test_save_and_convert_find_hidden_branches(tmp_path, fn):
    for export in (converted, lambda fn: jax2tf.save(tmp_path, fn, [OPEN])):
        with pytest.raises(jax2tf.ShapeError, match=r"test_size_branches.py:\d+ .* open size"):
            export(fn)


def test_convert_follows_jax_for_named_sizes_and_skips_unused_rules():
    x = floats(2, 3)
    assert_same(converted(squeezes, polymorphic_shapes=["b, n"])(x), squeezes(x))
    assert_same(converted(in_backward_rule, with_gradient=False)(x), x)


def test_a_constraint_settles_a_branch_and_is_enforced(tmp_path):
    fn = lambda x: 2 * x if x.shape[1] == 1 or not x.shape[0] else x
    constraints = ["x_1 >= 2", "batch >= 1"]
    model = reloaded(tmp_path, fn, [OPEN], polymorphic_constraints=constraints)
    assert_same(model(floats(1, 2)), floats(1, 2))
    for shape in ((2, 1), (0, 2)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="constraint"):
            model(floats(*shape))


def checked(x):
    assert x.shape[1] > 0 and x.shape[0] != -1
    if x.shape[1] == 13 or (x[:, :1].size == 0 and x.size != 0):
        raise ValueError("unlucky")
    return -x


def same_either_way(x):
    label = "one row" if x.shape[0] == 1 else "rows"
    return -x if label else x


def allows_for_open_sizes(x):
    with contextlib.suppress(jax.errors.InconclusiveDimensionOperation):
        assert int(x.shape[1]) < 1000
    with contextlib.suppress(KeyError):
        x = {}["for any size"]
    return jax.jit(lambda x, width: -x, static_argnums=1)(x, x.shape[1])


@pytest.mark.parametrize(
    "fn",
    [checked, same_either_way, allows_for_open_sizes, lambda x: jnp.where(x.shape[1] > -1, -x, x)],
)
def test_a_branch_that_changes_no_answer_is_accepted(tmp_path, fn):
    assert_same(converted(fn)(floats(1, 1)), -floats(1, 1))
    assert_same(reloaded(tmp_path, fn, [OPEN])(floats(1, 1)), -floats(1, 1))


def test_the_remedy_works(tmp_path):
    fn = lambda x: jnp.where(jnp.asarray(x.shape[1]) == 1, 2 * x, x)
    model = reloaded(tmp_path, fn, [OPEN])
    assert_same([model(floats(2, 1)), model(floats(2, 2))], [2 * floats(2, 1), floats(2, 2)])


def test_jax_compares_as_before_afterwards(tmp_path):
    with pytest.raises(jax2tf.ShapeError):
        jax2tf.save(tmp_path, lambda x: -x if x.shape[0] % 2 else x, [OPEN])
    (size,) = jax.export.symbolic_shape("n")
    assert size != 1 and size > 0 and "__bool__" not in vars(type(size))
