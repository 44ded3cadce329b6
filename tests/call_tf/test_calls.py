"""Arguments, results, types and errors of `call_tf`."""

import collections
import concurrent.futures
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.function import Defun

import jax2tf
from jax2tf._call_tf.tracing import callee, hlo
from tests.call_tf.functions import assert_close, rand, runs_on_host

X = rand(3)
Pair = collections.namedtuple("Pair", "left right")
DTYPES = "bool int8 int16 int32 uint8 uint16 uint32 float16 bfloat16 float32 complex64".split()  # noqa: SIM905


def test_pytrees_with_none_and_keywords(staging):
    def fn(pair, *, options, mode):
        assert mode == "twice" and options["absent"] is None
        return {"sum": Pair(pair.left + pair.right[0], None), "rest": [2 * options["scale"], ()]}

    call = functools.partial(jax2tf.call_tf(fn), mode="twice")
    got = staging(call)(Pair(X, [X]), options={"scale": 1.5, "absent": None})
    want = {"sum": Pair(2 * X, None), "rest": [3.0, ()]}
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(got))
    assert_close(got, want)


@pytest.mark.parametrize("result", [None, (), {}, [None]])
def test_no_results(staging, result):
    assert staging(jax2tf.call_tf(lambda x: result))(X) == result


def test_results_that_are_not_tensors(staging):
    variable = tf.Variable(X)
    slices = lambda: tf.IndexedSlices(tf.ones([1]), tf.constant([1]), tf.constant([2]))
    got = staging(jax2tf.call_tf(lambda: (X, 2.5, 3, True, variable, slices())))()
    assert [leaf.dtype.name for leaf in got[1:4]] == ["float32", "int32", "bool"]
    assert_close(got[:3] + got[4:], (X, 2.5, 3, X, np.float32([0, 1])))


def test_dtypes_are_kept(staging):
    arrays = [jnp.arange(3).astype(dtype) for dtype in DTYPES]
    results = staging(jax2tf.call_tf(lambda xs: [tf.concat([x, x], 0) for x in xs]))(arrays)
    for array, result in zip(arrays, results, strict=True):
        np.testing.assert_array_equal(result, np.tile(array, 2), strict=True)


def test_scalars_keep_their_dtypes():
    scalars = [jnp.ones((), dtype) for dtype in DTYPES]
    for scalar, result in zip(scalars, jax2tf.call_tf(lambda xs: xs)(scalars), strict=True):
        np.testing.assert_array_equal(result, scalar, strict=True)


def test_the_narrowest_dtypes():
    for dtype in (jnp.float8_e4m3fn, jnp.int4):
        assert jax2tf.call_tf(tf.identity)(jnp.ones(2, dtype)).dtype == dtype


def test_transfers_are_explicit():
    x = jnp.asarray(X)
    with jax.transfer_guard("disallow"):
        y = jax2tf.call_tf(tf.sin)(x)
    assert_close(y, np.sin(X))


def test_empty_arrays(staging):
    assert staging(jax2tf.call_tf(tf.transpose))(jnp.zeros((0, 3))).shape == (3, 0)


@pytest.mark.parametrize("x64", [False, True])
def test_64_bit_values(staging, x64):
    wide = tf.Variable(np.float64(1 + 2**-40))
    fn = lambda x: (tf.cast(x, tf.float64) * wide, tf.size(x, tf.int64), tf.constant(x.dtype.size))
    with jax.enable_x64(x64):
        product, size, width = staging(jax2tf.call_tf(fn))(np.ones(2, np.float64))
    assert (product.dtype.itemsize, size.dtype.itemsize, width) == (8 if x64 else 4,) * 3
    assert np.asarray(product)[0] == (1 + 2**-40 if x64 else 1)


def test_integers_that_do_not_fit_are_refused():
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        jax2tf.call_tf(tf.identity)(np.int64([2**40]))
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        jax2tf.call_tf(lambda: tf.constant(2**40))()


def millis(x):
    return x * 2, tf.cast(x, tf.int64) * 1000


WAYS_TO_STAGE = {
    "jit": jax.jit,
    "vmap": lambda fn: jax.jit(lambda x: jax.vmap(fn)(x[None])),
    "grad": lambda fn: jax.jit(jax.grad(fn, has_aux=True)),
    "scan": lambda fn: lambda x: jax.lax.map(fn, x[None]),
    "convert": jax2tf.convert,
}


@pytest.mark.parametrize("way", WAYS_TO_STAGE)
def test_a_jitted_int64_result_that_does_not_fit_raises(way):
    fn = WAYS_TO_STAGE[way](jax2tf.call_tf(millis))
    assert np.asarray(fn(np.float32(17))[1]).item() == 17_000
    with pytest.raises(Exception, match="int64 values that do not fit in int32"):
        np.asarray(fn(np.float32(1.7e9))[1])


def test_int64_results_that_must_fit_stay_in_the_program():
    fits = lambda x: (tf.argmax(x)[None], tf.cast(x > 0, tf.int64), tf.shape(x, tf.int64), 3)
    assert not runs_on_host(fits, X)
    assert runs_on_host(lambda: tf.constant(2**40))
    assert runs_on_host(lambda x: tf.cast(x, tf.uint64), np.int32(-1))
    with jax.enable_x64():
        assert not runs_on_host(millis, X)


def test_keys_arrive_as_their_words(staging):
    key = jax.random.key(7)
    got = staging(jax2tf.call_tf(lambda words: words + 0))(key)
    np.testing.assert_array_equal(got, jax.random.key_data(key))


def test_captured_values(staging):
    tensor, array = tf.constant(X), jnp.asarray(X)
    inner = tf.function(lambda x: x * tensor, autograph=False)
    assert_close(staging(jax2tf.call_tf(lambda x: inner(x) + jnp.negative(array)))(X), X * X - X)


def test_python_control_flow_in_a_tf_function(staging):
    @tf.function
    def halve_until_small(x):
        while tf.reduce_max(x) > 1:
            x = x / 2
        return x

    assert_close(staging(jax2tf.call_tf(halve_until_small))(np.float32([6, 3])), np.r_[0.75, 0.375])


@pytest.mark.parametrize("shape", [(), (1024,)])
def test_eager_calls_share_memory(shape):
    x = jnp.ones(shape)
    assert jax2tf.call_tf(lambda v: v)(x).unsafe_buffer_pointer() == x.unsafe_buffer_pointer()


def test_shared_memory_is_never_overwritten(staging):
    variable, x, array = tf.Variable(tf.zeros(1024)), jnp.ones(1024), np.ones(1024, np.float32)
    swap = staging(jax2tf.call_tf(lambda v: [variable.read_value(), variable.assign(v)][0]))
    before = swap(x).block_until_ready()
    variable.assign_add(tf.ones(1024))
    passed = jax2tf.call_tf(lambda v: v)(array)
    array[:] = 5
    assert (before == 0).all() and (x == 1).all() and (passed == 1).all()


def test_unaligned_and_sharded_arguments():
    unaligned = jax.device_put(np.arange(17, dtype=np.float32)[1:], may_alias=True)
    mesh = jax.sharding.Mesh(jax.devices()[:2], ["x"])
    sharded = jax.device_put(unaligned, jax.NamedSharding(mesh, jax.P("x")))
    on_host = jax2tf.call_tf(lambda v: tf.strings.to_number(tf.as_string(v * 2)))
    for fn in (on_host, jax2tf.call_tf(lambda v: v * 2)):
        for x in (unaligned, sharded):
            assert_close([fn(x), jax.jit(fn)(x)], [np.arange(1, 17) * 2] * 2)


def test_pmap():
    xs, weight = rand(2, 3), tf.Variable(2.0)
    assert_close(jax.pmap(jax2tf.call_tf(tf.sin))(xs), np.sin(xs))
    assert_close(jax.pmap(jax2tf.call_tf(lambda x: x * weight))(xs), 2 * xs)


def test_the_wrapper_looks_like_the_function():
    def documented(x):
        """Doubles."""

    wrapped = jax2tf.call_tf(documented)
    assert (wrapped.__name__, wrapped.__doc__) == ("documented", "Doubles.")


@pytest.mark.parametrize(
    "result", [lambda: tf.constant("a"), lambda: tf.TensorArray(tf.float32, 1), lambda: "text"]
)
def test_results_that_jax_cannot_hold(staging, result):
    with pytest.raises(ValueError, match="returns a result that is not convertible to JAX"):
        staging(jax2tf.call_tf(result))()


def test_bad_arguments():
    with pytest.raises(TypeError, match="needs a callable, but got int"):
        jax2tf.call_tf(3)
    with pytest.raises(TypeError, match="arrays of numbers or booleans, but got str"):
        jax2tf.call_tf(tf.identity)("text")


def test_the_functions_own_errors_come_through(staging):
    def fails(x):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        staging(jax2tf.call_tf(fails))(X)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[: x[1]],
        lambda x: tf.unique(x).y,
        lambda x: tf.cond(x[0] > 0, lambda: x[1:], lambda: x),
        lambda x: tf.range(x[0]),
    ],
)
def test_shapes_that_depend_on_the_data(fn):
    x = np.int32([1, 2, 2])
    expected = fn(tf.constant(x)).numpy()
    assert_close(jax2tf.call_tf(fn)(x), expected)
    with pytest.raises(ValueError, match=r"output has dynamic shape.*output_shape_dtype"):
        jax.jit(jax2tf.call_tf(fn))(x)
    assert_close(jax.jit(jax2tf.call_tf(fn, output_shape_dtype=expected))(x), expected)


def test_shapes_that_only_xla_can_infer():
    total = jax2tf.call_tf(lambda x: tf.reduce_sum(tf.boolean_mask(x, x > 0)))
    assert_close(jax.jit(total)(X), X[X > 0].sum())


def test_the_users_python_never_runs_on_made_up_data():
    seen = []
    record = lambda x: (seen.append(x.tolist()), x)[1]
    fn = lambda x: tf.numpy_function(record, [x], tf.float32)
    sevens = jnp.full(2, 7.0)
    with pytest.raises(jax2tf.ShapeError, match="output_shape_dtype"):
        jax.jit(jax2tf.call_tf(fn))(sevens)
    assert not seen
    assert_close(jax.jit(jax2tf.call_tf(fn, output_shape_dtype=sevens))(sevens), sevens)
    assert_close(jax.vmap(jax2tf.call_tf(fn))(sevens[None]), sevens[None])
    assert seen == [[7, 7]] * 2


def test_a_result_that_breaks_its_declaration_is_an_error():
    shrinks = lambda x: tf.numpy_function(lambda v: v[1:], [x], tf.float32)
    with pytest.raises(Exception, match="do not match the declared"):
        jax.jit(jax2tf.call_tf(shrinks, output_shape_dtype=X))(X).block_until_ready()


def test_a_tensorflow_1_function():
    double = Defun(tf.float32, func_name="double")(lambda x: x * 2)
    fn = jax2tf.call_tf(lambda x: tf.ensure_shape(double(x), x.shape))
    assert_close(jax.jit(fn)(X), 2 * X)


def test_ctc_loss_under_jit():
    fn = lambda x: tf.nn.ctc_loss([[1, 2]], x, [2], [4], logits_time_major=False, blank_index=0)
    x = tf.Variable(rand(1, 4, 4))
    with tf.GradientTape() as tape:
        loss = fn(x)[0]
    both = jax.jit(jax.value_and_grad(lambda v: jax2tf.call_tf(fn)(v)[0]))
    assert_close(both(x.numpy()), (loss, tape.gradient(loss, x)))


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ((X, X), "pytree of the TensorFlow function results does not match"),
        (None, "pytree of the TensorFlow function results does not match"),
        (X[:2], "do not match the declared output_shape_dtype"),
        (X[None], "do not match the declared output_shape_dtype"),
        (np.int32([1, 2, 3]), "do not match the declared output_shape_dtype"),
    ],
)
def test_wrong_declarations(staging, declared, message):
    with pytest.raises(ValueError, match=message):
        staging(jax2tf.call_tf(tf.sin, output_shape_dtype=declared))(X)


def test_declarations_of_any_kind(staging):
    declared = [tf.TensorSpec([3]), jax.ShapeDtypeStruct([3], np.float64), jnp.asarray(X)]
    got = staging(jax2tf.call_tf(lambda x: [x] * 3, output_shape_dtype=declared))(X)
    assert_close(got, [X] * 3)


def test_an_unchanged_function_is_the_same_primitive():
    weight = tf.Variable(1.0)
    inner = tf.function(tf.sin, autograph=False)
    fn = jax2tf.call_tf(lambda x: tf.cond(x > 0, lambda: inner(x) * weight, lambda: x * scale))
    function = lambda: jax.make_jaxpr(lambda x: fn(x))(1.0).eqns[0].params["function"]
    scale = 2.0
    first = function()
    assert function() is first
    scale = 3.0
    assert function() is not first


def test_an_eager_gradient_sees_a_frozen_layer():
    norm = tf.keras.layers.BatchNormalization()
    norm.build((None, 1))
    fn = lambda x: norm(tf.reshape(x * [1.0, 3.0], [2, 1]), training=True)
    called, model = jax2tf.call_tf(fn), jax2tf.from_tf(fn, jnp.ones(2))
    for trainable in True, False:
        norm.trainable = trainable
        model = model.replace(state={v.value.name[:-2]: v.numpy() for v in norm.variables[2:]})
        slopes = [jax.grad(lambda x, f=f: f(x).sum())(jnp.ones(2)) for f in (model, called)]
        x = tf.Variable([1.0, 1.0])
        with tf.GradientTape() as tape:
            y = fn(x)
        assert_close(slopes, [tape.gradient(y, x)] * 2)


def test_a_changed_custom_gradient_or_variable_is_seen():
    def steep(x):
        factor = steepness
        return tf.custom_gradient(lambda v: (v, lambda dy: dy * factor))(x)

    slopes = jax.grad(jax2tf.call_tf(steep)), jax.grad(jax2tf.call_tf(lambda x: x * weight))
    for steepness in 2.0, 3.0:
        weight = tf.Variable(steepness)
        assert [slope(1.0) for slope in slopes] == [steepness] * 2


def test_a_variable_that_a_later_call_creates():
    made = []

    def fn(x):
        if grown and not made:
            made.append(tf.Variable(tf.ones([]) * 3))
        return x * made[0] if made else x

    slope, grown = jax.grad(jax2tf.call_tf(fn)), False
    assert slope(1.0) == 1
    grown = True
    assert jax.jit(slope)(1.0) == 3


def test_changed_python_values_are_seen():
    settings = tf.Module()
    settings.options, offset = {"scale": 2.0}, tf.constant(0.0)
    slope = jax.grad(jax2tf.call_tf(lambda x: x * (settings.options["scale"] + offset)))
    assert slope(1.0) == 2
    settings.options["scale"] = 3.0
    assert slope(1.0) == 3
    offset = tf.constant(4.0)
    assert slope(1.0) == 7


def test_private_attributes_arrays_and_generators_are_seen():
    class Scaler:
        def __call__(self, x):
            return x * self._scale * array[0] * many[-1]

    scaler, array, many = Scaler(), np.ones(1, np.float32), [1.0] * 1000
    scaler._scale = 2.0
    slope = jax.grad(jax2tf.call_tf(scaler))
    assert slope(1.0) == 2
    scaler._scale = 3.0
    assert slope(1.0) == 3
    array[0] = 2
    assert slope(1.0) == 6
    many[-1] = 2.0
    assert slope(1.0) == 12

    numbers = iter([1.0, 2.0])
    slope = jax.grad(jax2tf.call_tf(lambda x: x * next(numbers)))
    assert [slope(1.0), slope(1.0)] == [1, 2]
    slope = jax.grad(jax2tf.call_tf(lambda x: x * np.random.random()))
    assert slope(1.0) != slope(1.0)


def test_what_xla_would_ignore_runs_on_the_host():
    assert not runs_on_host(tf.sin, X)
    for check in (
        lambda x: tf.debugging.check_numerics(x, "not finite"),
        lambda x: [tf.debugging.Assert(tf.math.is_finite(x), ["not finite"]), x][1],
    ):
        with pytest.raises(Exception, match="not finite"):
            jax.jit(jax2tf.call_tf(check))(np.nan).block_until_ready()


def test_16_threads_on_one_function():
    weight, calls = tf.Variable(2.0), tf.Variable(0)
    pure = jax2tf.call_tf(tf.sin)
    counted = jax2tf.call_tf(lambda x: [calls.assign_add(1), x * weight][1])
    loss = lambda x: (pure(x) + counted(x)).sum()
    forms = [jax.grad(loss), jax.jit(jax.grad(loss))]

    def work(index):
        for step in range(6):
            x = rand(1 + index % 2, seed=100 * index + step)
            assert_close(forms[step % 2](x), np.cos(x) + 2)
            assert_close(pure(x), np.sin(x))
        jax.effects_barrier()

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))
    assert calls.numpy() == 16 * 6


def test_traces_of_old_shapes_are_freed(monkeypatch):
    monkeypatch.setattr(callee, "_KEPT_TYPES", 2)
    graphs = []

    def sine(x):
        graphs.append(weakref.ref(x.graph))
        return tf.sin(x)

    fn = jax2tf.call_tf(sine)
    for x in (rand(size) for size in range(1, 7)):
        assert_close(jax.vjp(fn, x)[1](x), x * np.cos(x))
    gc.collect()
    assert sum(graph() is not None for graph in graphs) == 2


def test_dead_jitted_functions_free_their_tensors(monkeypatch):
    # TensorFlow keeps each graph that it compiles for ever, so that must not hold the tensor.
    sizes, graphs, compile_ = [], [], hlo._compile

    def measured(fn, specs):
        graph = tf.function(fn, autograph=False).get_concrete_function(*specs).graph
        sizes.append(graph.as_graph_def().ByteSize())
        return compile_(fn, specs)

    def scaled(x):
        graphs.append(weakref.ref(x.graph))
        return tf.nn.silu(x) * tensor + tf.cast(halves, tf.float32) + tf.cast(wide, tf.float32)

    monkeypatch.setattr(hlo, "_compile", measured)
    values = rand(50_000)
    tensor, halves, wide = tf.constant(values), values.astype(jnp.bfloat16), values.astype(float)
    want = values * (1 + jax.nn.silu(1.0)) + halves.astype(np.float32)
    assert_close(jax.jit(jax2tf.call_tf(scaled))(1.0), want)
    jax.clear_caches()
    gc.collect()
    assert [graph() for graph in graphs] == [None]
    assert len(sizes) == 1 and sizes[0] < 20_000


def test_the_same_function_lowers_to_the_same_text():
    def lowered():
        double = lambda x: tf.while_loop(lambda c: c < 9, lambda c: [c * 2], [x])
        return jax.jit(jax2tf.call_tf(double)).lower(1.0).as_text()

    assert lowered() == lowered()


def test_containers_that_a_module_wrapped():
    # Named as Keras's: other tests import JAX's own bridge, which makes pytrees of tf.Module's.
    wrapped = type("TrackedList", (list,), {})
    assert jax2tf.call_tf(lambda xs: wrapped([len(xs[1:] + xs)]))(wrapped([1.0, 2.0])) == [3]
    assert jax2tf.convert(lambda x: wrapped([x, -x]))(1.0) == [1, -1]
