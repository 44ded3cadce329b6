"""The corners of the compatibility module that no feature's quick test reaches."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.function import Defun

import jax2tf
from jax2tf._compat import equinox
from jax2tf._compat.jax.definitions import lowered_function
from jax2tf._compat.jax.jaxprs import place
from jax2tf._compat.keras import nested_layers
from jax2tf._compat.tensorflow import graphs, saving, sessions, startup, tf_runtime


def test_a_ref_that_the_function_makes_needs_no_rule():
    def count(x):
        total = jax.new_ref(jnp.zeros_like(x))
        total[...] += x
        return total[...] * 2

    x = np.float32([1, 2])
    np.testing.assert_array_equal(jax2tf.convert(count, backend="tf")(x), jax.jit(count)(x))


def test_a_table_of_open_length_is_searched_as_jax_does():
    def search(table, x):
        methods = ("scan", "scan_unrolled", "sort", "compare_all")
        found = [
            jnp.searchsorted(table, x, s, method=m) for m in methods for s in ("left", "right")
        ]
        fixed = (
            jnp.searchsorted(np.float32([0, 1]), x, method="sort"),
            jnp.digitize(x, np.arange(2)),
        )
        found.append(jnp.searchsorted(jnp.arange(table.size), (x > 0) + 1))
        return [*found, *fixed, jnp.digitize(x, table), jnp.interp(x, table, table * 2)]

    converted = jax2tf.convert(search, polymorphic_shapes=["n", "m"], backend="tf")
    traced = tf.function(converted, autograph=False, input_signature=[tf.TensorSpec([None])] * 2)
    table = np.float32([-1, -0.0, 1, 1, 2, 0.5, np.inf, np.nan])  # one entry is out of order
    x = np.float32([-2, -1, 0, 0.7, 1, 3, np.inf, np.nan])
    for got, want in zip(traced(table, x), jax.jit(search)(table, x), strict=True):
        np.testing.assert_allclose(got.numpy(), np.asarray(want), 1e-6, strict=True)


def test_an_eager_executor_raises_the_error_of_tensorflow():
    take = tf.function(lambda index: tf.gather([1.0], index), autograph=False)
    execute = tf_runtime.eager_executor(take.get_concrete_function(tf.TensorSpec((), tf.int32)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        execute([tf.constant(3)])


def test_a_session_runs_in_the_calling_thread():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, [2])
        runner = sessions.Runner(session, [x], [x * 2])
        np.testing.assert_array_equal(runner.in_this_thread([np.float32([1, 2])]), [[2, 4]])


def test_a_package_that_was_hidden_from_tensorflow_can_be_imported_later(monkeypatch):
    monkeypatch.setattr(startup, "_UNNEEDED", ("not_imported_yet",))
    startup.import_tensorflow_alone()
    assert "not_imported_yet" not in sys.modules


def test_a_converted_call_tf_traces_ahead_of_a_save():
    scale = tf.Variable(3.0)
    converted = jax2tf.convert(jax2tf.call_tf(lambda x: x * scale))
    with saving.as_if_saving(tf.saved_model.SaveOptions()):
        function = tf.function(converted, autograph=False).get_concrete_function(tf.TensorSpec(()))
    assert function(tf.constant(2.0)) == 6


def test_a_size_compared_with_what_is_no_size_is_no_branch(tmp_path):
    fn = lambda x: x * 2 if x.shape[0] == "all" else x
    jax2tf.save(tmp_path, fn, [tf.TensorSpec([None])])
    np.testing.assert_array_equal(tf.saved_model.load(str(tmp_path))([1.0]), [1])


def test_sizes_that_jax_needs_to_be_equal_become_one(tmp_path):
    fn = lambda x, y: jnp.concatenate([x, y])
    jax2tf.save(tmp_path, fn, [tf.TensorSpec([2, None]), tf.TensorSpec([3, None])])
    x, y = np.ones((2, 4), np.float32), np.zeros((3, 4), np.float32)
    np.testing.assert_array_equal(tf.saved_model.load(str(tmp_path))(x, y), fn(x, y))


def test_a_call_of_a_tensorflow_1_function_is_read_and_copied():
    double = Defun(tf.float32, func_name="twice")(lambda x: x * 2)
    with tf.Graph().as_default() as graph:
        double.add_to_graph(graph)
        (y,) = tf.raw_ops.PartitionedCall(args=[tf.constant(1.0)], Tout=[tf.float32], f=double)
    assert "Mul" in {op.type for op in graphs.function_graph(y.op, "twice").get_operations()}
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        assert session.run(graphs.copy_op(y.op, [tf.constant(4.0)]).outputs) == [8]


def test_an_equations_place_has_its_scopes_without_the_transformations():
    def block(x):
        with jax.named_scope("outer"):
            return jax.vmap(jax.named_scope("inner")(jax.lax.sin))(x)

    (equation,) = jax.make_jaxpr(block)(np.ones(2)).eqns
    line = block.__code__.co_firstlineno + 2
    assert place(equation) == f"{__file__}:{line} (in outer/inner)"


def test_a_users_callback_is_no_check_of_equinox():
    assert equinox.error_messages(lambda index: index) is None


def test_a_primitive_with_a_lowering_of_its_own_has_no_definition():
    assert lowered_function(jax.lax.sin_p) is None


def test_keras_layers_are_found_at_any_depth():
    inner = tf.keras.layers.Dense(1)
    outer = tf.keras.Sequential([tf.keras.layers.TimeDistributed(inner)])
    assert {id(outer), id(inner)} <= set(map(id, nested_layers(outer)))
