"""`call_tf` with `convert`, `jax.export` and SavedModels, in both directions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from jax import lax

import jax2tf
from tests.call_tf.functions import assert_close, rand

X = rand(3)
ROWS = rand(4, 3)


@pytest.fixture(params=["xla", "tf"])
def convert(request):
    return lambda fn, **options: jax2tf.convert(fn, backend=request.param, **options)


def reloaded(path, fn, *specs, keep=None, gradients=True):
    module = tf.Module()
    module.keep = keep
    module.f = tf.function(fn, autograph=False, input_signature=specs)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=gradients)
    tf.saved_model.save(module, str(path), options=options)
    return tf.saved_model.load(str(path))


def tf_gradient(fn, x, sources=None):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = fn(x)
    return tape.gradient(y, x if sources is None else sources)


def op_types(fn, *specs):
    graph = tf.function(fn, autograph=False).get_concrete_function(*specs).graph.as_graph_def()
    return [node.op for f in graph.library.function for node in f.node_def] + [
        node.op for node in graph.node
    ]


@jax.custom_vjp
def steep_square(x):
    return x * x


steep_square.defvjp(lambda x: (x * x, x), lambda x, g: (5 * x * g,))


def test_jax_to_tf_and_back(convert, staging):
    fn = lambda v: {"a": jnp.sin(v["x"]) * v["n"], "b": [steep_square(v["x"]), v["n"] + 1]}
    back, value = jax2tf.call_tf(convert(fn)), {"x": X, "n": 2}
    assert_close(staging(back)(value), fn(value))
    slope = staging(jax.grad(lambda x: back({"x": x, "n": 2})["b"][0].sum()))
    assert_close(slope(X), 5 * X)


def test_three_levels_deep(convert):
    fn = tf.sin
    for _ in range(3):
        fn = convert(lambda x, inner=fn: 2 * jax2tf.call_tf(inner)(x))
    assert_close((fn(X), tf_gradient(fn, X)), (8 * np.sin(X), 8 * np.cos(X)))
    assert_close(jax.jit(jax.grad(jax.grad(jax2tf.call_tf(fn))))(0.5), -8 * np.sin(0.5))


def test_forward_mode_and_vmap_of_a_converted_function(convert):
    back = jax2tf.call_tf(convert(lambda x: jnp.sin(x) * x.sum()))
    want = jax.vmap(jax.jacfwd(lambda x: jnp.sin(x) * x.sum()))(ROWS)
    assert_close(jax.vmap(jax.jacfwd(back))(ROWS), want)


def test_a_reloaded_model_with_a_variable_batch(convert, staging, tmp_path):
    weights = tf.Variable(X)
    fn = convert(lambda w, x: steep_square(x * w).reshape(-1), polymorphic_shapes=[None, "b, 3"])
    model = reloaded(tmp_path, lambda x: fn(weights, x), tf.TensorSpec([None, 3]), keep=weights)
    back = jax2tf.call_tf(model.f)
    assert_close(staging(back)(ROWS), ((ROWS * X) ** 2).ravel())
    assert_close(staging(jax.grad(lambda x: back(x).sum()))(ROWS), 5 * ROWS * X * X)


def test_gradients_that_were_left_out(convert, tmp_path):
    disabled = convert(jnp.sin, with_gradient=False)
    for fn in (disabled, reloaded(tmp_path / "a", disabled, tf.TensorSpec([])).f):
        assert_close(jax.jit(jax2tf.call_tf(fn))(1.0), np.sin(1))
        with pytest.raises(Exception, match="does not support gradients"):
            jax.grad(jax2tf.call_tf(fn))(1.0)
    model = reloaded(tmp_path / "b", convert(jnp.sin), tf.TensorSpec([]), gradients=False)
    assert_close(jax.jit(jax2tf.call_tf(model.f))(1.0), np.sin(1))
    with pytest.raises(TypeError, match="experimental_custom_gradients=True"):
        jax.grad(jax2tf.call_tf(model.f))(1.0)


def test_variables_stay_trainable_and_live(convert, tmp_path):
    weights = tf.Variable(X)
    layer = jax.jit(jax2tf.call_tf(lambda x: x * weights))
    layer(X)  # so that JAX has a trace of it already
    fn = convert(lambda x: lax.scan(lambda v, _: (jnp.sin(layer(v)), None), x, length=2)[0])
    plain = lambda x: tf.sin(tf.sin(x * weights) * weights)
    model = reloaded(tmp_path, fn, tf.TensorSpec([3]), keep=weights)
    for value in (X, 2 * X):
        weights.assign(value), model.keep.assign(value)
        want = plain(X), tf_gradient(plain, X, weights)
        assert_close((fn(X), tf_gradient(fn, X, weights)), want)
        assert_close((model.f(X), tf_gradient(model.f, X, model.keep)), want)


def test_a_variable_two_levels_down(convert):
    weight = tf.Variable(2.0)
    inner = convert(jax2tf.call_tf(lambda x: x * weight))
    fn = convert(jax.grad(lambda x: jax2tf.call_tf(inner)(x) ** 2))  # 2 * x * weight**2
    assert_close((fn(3.0), tf_gradient(fn, 3.0, weight)), (24, 24))


def test_assignments_happen_once_for_each_call(convert):
    count = tf.Variable(0, dtype=tf.int64)
    scaled = jax2tf.call_tf(lambda x: x * tf.cast(count.assign_add(1), tf.float32))
    fn = convert(lambda x: lax.fori_loop(0, 2, lambda _, v: scaled(v), x))
    assert_close(fn(X), 2 * X)
    assert_close(tf_gradient(tf.function(fn, autograph=False), X), np.full(3, 12))
    assert count.numpy() == 4


def test_random_numbers_are_fresh_and_the_gradient_uses_them(convert):
    fn = convert(jax2tf.call_tf(lambda x: tf.nn.dropout(x, 0.5)))
    ones = tf.Variable(tf.ones(64))
    with tf.GradientTape() as tape:
        y = fn(ones)
    assert_close(tape.gradient(y, ones), y)
    assert not np.array_equal(y, fn(ones))


def test_side_effects_keep_their_order_and_are_not_repeated(convert, capfd):
    shown = jax2tf.call_tf(lambda x: [tf.print("saw", x), x * 2][1], ordered=True)
    fn = convert(lambda x: shown(lax.fori_loop(0, 2, lambda _, v: shown(v), x)))
    assert tf_gradient(fn, 1.0) == 8
    seen = [line for line in capfd.readouterr().err.splitlines() if line.startswith("saw")]
    assert seen == ["saw 1", "saw 2", "saw 4"]


def test_a_gradient_that_would_advance_an_iterator_again_is_refused(convert):
    numbers = iter(tf.data.Dataset.range(1, 9, output_type=tf.float32))
    fn = convert(jax2tf.call_tf(lambda x: x * numbers.get_next()))
    assert [fn(1.0), fn(1.0)] == [1, 2]
    with pytest.raises(jax2tf.ConversionError, match="would run IteratorGetNext again"):
        tf_gradient(fn, 1.0)


def test_a_gradient_runs_python_again_only_if_it_has_no_effects(convert):
    square = lambda x: tf.ensure_shape(tf.py_function(lambda v: v * v, [x], tf.float32), [])
    with pytest.raises(jax2tf.ConversionError, match="has_side_effects=False"):
        tf_gradient(convert(jax2tf.call_tf(square)), 3.0)
    assert tf_gradient(convert(jax2tf.call_tf(square, has_side_effects=False)), 3.0) == 6


def test_a_64_bit_variable_is_never_assigned_at_32_bits(convert):
    clock = tf.Variable(np.float64(2**40), name="clock")
    tick = jax2tf.call_tf(lambda: clock.assign_add(1))
    with pytest.raises(jax2tf.ConversionError, match=r"'clock:0'.*jax_enable_x64"):
        convert(tick)()
    with jax.enable_x64():
        convert(tick)()
    assert clock.numpy() == 2**40 + 1


def test_strings_and_tables_are_saved(convert, tmp_path):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["1"], [7.0]), 2.0)
    lookup = jax2tf.call_tf(lambda x: x * table.lookup(tf.as_string(tf.cast(x, tf.int32))))
    fn = convert(lambda x: jnp.square(lookup(x)), polymorphic_shapes=["n"])
    model = reloaded(tmp_path, fn, tf.TensorSpec([None]), keep=table)
    x = np.float32([1, 3])
    assert_close((model.f(x), tf_gradient(model.f, x)), (np.r_[49, 36], np.r_[98, 24]))


def test_plain_ops_hold_the_function_itself():
    fn = lambda x: jax2tf.call_tf(lambda v: tf.image.resize(v[None, ..., None], (2, 2)))(x) + 1
    ops = op_types(jax2tf.convert(fn, backend="tf"), tf.TensorSpec([4, 3]))
    assert "ResizeBilinear" in ops and not any(op.startswith("Xla") for op in ops)
    assert op_types(jax2tf.convert(fn), tf.TensorSpec([4, 3])).count("XlaCallModule") == 1


def test_plain_ops_refuse_an_xla_module_inside():
    fn = jax2tf.call_tf(jax2tf.convert(jnp.sin))
    with pytest.raises(jax2tf.ConversionError, match="XLA module"):
        jax2tf.convert(fn, backend="tf")(X)
    assert_close(jax2tf.convert(fn, backend="auto")(X), np.sin(X))


SYMBOLIC = {
    "elementwise": lambda x: tf.nn.softmax(x * X),
    "mean": lambda x: x - tf.reduce_mean(x, 0),
    "reshape": lambda x: tf.reshape(x * x, [-1]),
    "concat": lambda x: tf.concat([x, x * x], 0)[1:],
    "outer": lambda x: tf.matmul(x, x, transpose_b=True),
    "pad": lambda x: tf.pad(x * x, [[1, 2], [0, 0]]),
    "range": lambda x: x * tf.cast(tf.range(tf.shape(x)[0]), tf.float32)[:, None],
    "shape": lambda x: tf.cast(tf.shape(x), tf.float32) * x[0, 0],
    "last row": lambda x: x[-1] ** 2,
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_result_sizes_are_found(name):
    tf_fn = SYMBOLIC[name]
    fn = jax2tf.call_tf(tf_fn)
    both = lambda x: (fn(x), jax.grad(lambda v: (fn(v) ** 2).sum())(x))
    converted = jax2tf.convert(both, polymorphic_shapes=["b, 3"], with_gradient=False)
    converted = tf.function(converted, [tf.TensorSpec([None, 3])], autograph=False)
    for x in (ROWS[:1], ROWS):
        want = tf_fn(tf.constant(x)), tf_gradient(lambda v: tf_fn(v) ** 2, x)
        assert_close(converted(x), want)


def test_convert_with_symbolic_shapes(convert):
    def fn(x):
        half = jax.ShapeDtypeStruct((x.shape[0] // 2, 3), x.dtype)
        halved = jax2tf.call_tf(lambda v: v[: tf.shape(v)[0] // 2], output_shape_dtype=half)(x)
        return halved.sum() + jax2tf.call_tf(SYMBOLIC["concat"])(x)

    plain = lambda x: tf.reduce_sum(x[: len(x) // 2]) + SYMBOLIC["concat"](x)
    converted = tf.function(
        convert(fn, polymorphic_shapes=["b, 3"]), [tf.TensorSpec([None, 3])], autograph=False
    )
    for x in (ROWS[:3], ROWS):
        assert_close((converted(x), tf_gradient(converted, x)), (plain(x), tf_gradient(plain, x)))


@pytest.mark.parametrize("shape", [lambda b: (b + 1, 3), lambda b: (5, 3), lambda b: (b,)])
def test_a_wrong_symbolic_declaration(convert, shape):
    def fn(x):
        declared = jax.ShapeDtypeStruct(shape(x.shape[0]), x.dtype)
        return jax2tf.call_tf(tf.sin, output_shape_dtype=declared)(x)

    with pytest.raises(ValueError, match="do not match the declared output_shape_dtype"):
        convert(fn, polymorphic_shapes=["b, 3"])(ROWS)


def test_a_declaration_that_the_data_breaks(convert):
    fn = convert(jax2tf.call_tf(lambda x: tf.unique(x).y, output_shape_dtype=X))
    assert_close(fn(X), X)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible with expected shape"):
        fn(np.ones(3, np.float32))


def test_symbolic_shapes_that_cannot_be_found_or_exported():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), np.float32)
    with pytest.raises(ValueError, match="output has dynamic shape"):
        jax.eval_shape(jax2tf.call_tf(lambda x: x[:5]), spec)
    with pytest.raises(jax2tf.ConversionError, match="can't be exported with symbolic shapes"):
        jax.export.export(jax.jit(jax2tf.call_tf(lambda x: tf.cumsum(x, 0))))(spec)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: tf.reduce_sum(x[:100_000]),
        lambda x: tf.reduce_sum(x[tf.shape(x)[0] - 200_000 :]),
        lambda x: tf.cond(tf.shape(x)[0] == 1, lambda: x, lambda: -x),
        lambda x: x * tf.cast(tf.minimum(tf.size(x), 10**6), tf.float32),
        lambda x: x * tf.minimum(tf.cast(tf.size(x), tf.float32), 1e6),
    ],
)
def test_export_refuses_what_changes_at_some_size(fn):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), np.float32)
    with pytest.raises(jax2tf.ConversionError, match="can't be exported with symbolic shapes"):
        jax.export.export(jax.jit(jax2tf.call_tf(fn)))(spec)


def test_a_symbolic_result_size_is_checked_on_each_call(convert):
    head = jax2tf.call_tf(lambda x: x[:100_000])
    fn = convert(lambda x: head(x).mean(), polymorphic_shapes=["n"])
    fn = tf.function(fn, [tf.TensorSpec([None])], autograph=False)
    assert fn(tf.ones(5)) == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="output_shape_dtype"):
        fn(tf.ones(200_000))


@pytest.mark.parametrize("mean", [lambda f: f, lambda f: lambda x: jax.value_and_grad(f)(x)[0]])
def test_a_result_size_is_checked_when_the_argument_merges_two_sizes(convert, mean):
    scale = tf.Variable(1.0)
    head = jax2tf.call_tf(lambda x: x[:100_000] * scale)
    fn = convert(mean(lambda x: head(x.ravel()).mean()), polymorphic_shapes=["b, t"])
    fn = tf.function(fn, [tf.TensorSpec([None, None])], autograph=False)
    assert fn(tf.ones((2, 4))) == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="output_shape_dtype"):
        fn(tf.ones((2, 100_000)))


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: [tf.debugging.assert_positive(x), x][1], "has the Assert op"),
        (lambda x: tf.debugging.check_numerics(x, "bad"), "has the CheckNumerics op"),
        (lambda x: tf.cast(x, tf.int64), "may not fit"),
        (lambda x: x * tf.random.stateless_truncated_normal([], [1, 2]), "other numbers"),
    ],
)
def test_export_drops_nothing_without_a_word(fn, cause):
    with pytest.raises(jax2tf.ConversionError, match=cause):
        jax.export.export(jax.jit(jax2tf.call_tf(fn)))(X)


def test_checked_results_reach_tflite(tmp_path):
    fn = jax2tf.call_tf(lambda x: (tf.sin(x), tf.argmax(x, 1) + 1))
    jax2tf.save_tflite(tmp_path / "m.tflite", fn, [tf.TensorSpec([None, 3], name="x")])
    run = Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()
    assert_close(run(x=ROWS), (np.sin(ROWS), ROWS.argmax(1) + 1))


def test_export_drops_assertions_on_request():
    fn = jax2tf.call_tf(lambda x: [tf.debugging.assert_positive(x), -x][1], has_side_effects=False)
    assert_close(jax.export.export(jax.jit(fn))(X).call(X), -X)


def test_export_for_several_platforms():
    weights = tf.Variable(X)
    fn = jax.jit(jax2tf.call_tf(lambda x: tf.sin(x) * weights))
    exported = jax.export.export(fn, platforms=["tpu", "cpu", "cuda"])(X)
    restored = jax.export.deserialize(exported.serialize(vjp_order=1))
    weights.assign(2 * X)
    assert_close(restored.call(X), np.sin(X) * X)
    assert_close(jax.grad(lambda x: restored.call(x).sum())(X), np.cos(X) * X)


def test_export_with_dynamic_shapes_inside():
    total = jax.jit(jax2tf.call_tf(lambda x: tf.reduce_sum(tf.boolean_mask(x, x > 0))))
    assert_close(jax.export.export(total)(X).call(X), X[X > 0].sum())


def test_export_of_random_numbers_and_refusal_of_assignments():
    drop = jax2tf.call_tf(lambda x: tf.nn.dropout(x, 0.5))
    exported = jax.export.export(jax.jit(lambda x: jax.jvp(drop, [x], [x])))(jnp.ones(64))
    y, slope = exported.call(jnp.ones(64))
    assert_close(slope, y)
    assert set(np.unique(y)) == {0, 2}
    with pytest.raises(jax2tf.ConversionError, match="assigns to variables"):
        jax.export.export(jax.jit(jax2tf.call_tf(tf.Variable(X).assign_add)))(X)


def test_call_tf_on_values_while_tensorflow_traces():
    @tf.function(autograph=False)
    def outer(x):
        return x + jax.jit(jax.grad(jax2tf.call_tf(tf.sin)))(0.0) + jax2tf.call_tf(tf.exp)(0.0)

    assert outer(tf.constant(1.0)) == 3


def modules_of(fn, *specs):
    graph = tf.function(fn, autograph=False).get_concrete_function(*specs).graph
    return [op for op in graph.get_operations() if op.type == "XlaCallModule"]


def test_graph_calls_stay_tensorflow_functions(tmp_path):
    weights = tf.Variable(X)
    kept = jax2tf.call_tf(lambda x: tf.sin(x) * weights, call_tf_graph=True)
    fn = jax2tf.convert(lambda x: kept(x) + 1, polymorphic_shapes=["b, 3"])
    (module,) = modules_of(fn, tf.TensorSpec([None, 3]))
    assert len(module.get_attr("function_list")) == 1
    model = reloaded(tmp_path, fn, tf.TensorSpec([None, 3]), keep=weights)
    assert_close((model.f(ROWS), tf_gradient(model.f, ROWS)), (fn(ROWS), np.cos(ROWS) * X))
    assert_close(kept(ROWS) + 1, fn(ROWS))
    with pytest.raises(ValueError, match=r"only support exporting by jax2tf\.convert"):
        jax.jit(kept)(X)


def test_graph_calls_do_not_wrap_an_int64():
    millis = jax2tf.call_tf(lambda s: tf.cast(s, tf.int64) * 1000, call_tf_graph=True)
    assert jax2tf.convert(millis)(np.int32([7])).numpy().tolist() == [7000]
    with pytest.raises(tf.errors.InvalidArgumentError, match="do not fit in int32"):
        jax2tf.convert(millis)(np.int32([1_700_000_000]))


def test_graph_calls_check_a_symbolic_result_size():
    head = jax2tf.call_tf(lambda x: x[:100_000], call_tf_graph=True)
    fn = jax2tf.convert(lambda x: head(x).mean(), polymorphic_shapes=["n"])
    fn = tf.function(fn, [tf.TensorSpec([None])], autograph=False)
    assert fn(tf.ones(4)) == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="200000"):
        fn(tf.ones(200_000))
    flat = jax2tf.convert(lambda x: head(x.ravel()), polymorphic_shapes=["b, t"])
    with pytest.raises(jax2tf.ShapeError, match="Declare them with output_shape_dtype"):
        tf.function(flat, [tf.TensorSpec([None, None])], autograph=False)(ROWS)


@pytest.mark.parametrize("ordered", [False, True])
def test_graph_calls_that_xla_cannot_compile_are_left_to_the_runtime(ordered, tmp_path):
    show = jax2tf.call_tf(tf.print, call_tf_graph=True, ordered=ordered)
    fn = jax2tf.convert(lambda x: lax.fori_loop(0, 2, lambda _, v: [show(v), v + 1][1], x))
    (module,) = modules_of(fn, tf.TensorSpec([]))
    assert len(module.get_attr("function_list")) == 1
    reloaded(tmp_path, fn, tf.TensorSpec([]))


def test_a_save_adopts_the_variables_that_call_tf_uses(tmp_path):
    held, loose = tf.Variable(2.0), tf.Variable(3.0)
    root = tf.Module()
    root.held, root.part = held, tf.Module()
    fn = jax2tf.convert(jax2tf.call_tf(lambda x: x * held * loose), with_gradient=False)
    root.part.fn = tf.function(fn, [tf.TensorSpec([])])
    for value in 3.0, 5.0:
        loose.assign(value)
        tf.saved_model.save(root, tmp_path)
        assert tf.saved_model.load(tmp_path).part.fn(1.0) == 2 * value
    assert tf.train.TrackableView.children(root.part).keys() == {"fn", "call_tf_variable_0"}


def test_a_custom_gradient_holds_beside_a_tensorflow_variable():
    scale, x = tf.Variable(2.0), tf.constant([1.0, 2.0])
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, slope: (-slope,))
    converted = jax2tf.convert(lambda x: reverse(jax2tf.call_tf(lambda x: x * scale)(x)))
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = converted(x)
    assert tape.gradient(y, x).numpy().tolist() == [-2, -2]
