"""Batch sizes: those of the examples, buckets, warm-up, and whether rows may share a batch."""

import jax
import jax.numpy as jnp
import pytest
import tensorflow as tf
from jax import lax
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

import jax2tf
from jax2tf.saved_models.capture.traced_signature import TracedSignature
from jax2tf.saved_models.store.records import BATCHING_FILE, WARMUP_FILE
from jax2tf.saved_models.verify import examples
from jax2tf.saved_models.verify.rows.proof import mixing_in_program, padded
from tests.support import cpp_loader
from tests.support.saving import PARAMS, ROWS, X, assert_same, dense, floats, op_types


def warmup(path):
    for record in tf.data.TFRecordDataset(str(path / WARMUP_FILE)):
        request = PredictionLog.FromString(record.numpy()).predict_log.request
        inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
        yield path, request.model_spec.signature_name, inputs


def function(fn, *inputs, **options):
    return TracedSignature("f", jax2tf.Signature(fn, inputs, **options))


@pytest.mark.parametrize("backend", ["xla", "auto"])
def test_buckets_are_warmed_and_pad_only_for_xla(tmp_path, backend):
    report = jax2tf.save(tmp_path, dense, [ROWS], PARAMS, backend=backend, batch_buckets=[4, 2])
    assert [len(inputs["x"]) for *_, inputs in warmup(tmp_path)] == [2, 4]
    assert ("GatherV2" in op_types(tmp_path)) == (backend == "xla")
    assert "--enable_batching=true" in report.serving_flags
    parameters = (tmp_path / BATCHING_FILE).read_text()
    assert "max_batch_size { value: 4 }" in parameters and "allowed_batch_sizes: 2" in parameters
    model = tf.saved_model.load(tmp_path)
    for rows in (0, 3, 5):
        assert_same(model(X[:rows]), dense(PARAMS, X[:rows]))


def test_no_batching_parameters_for_requests_that_a_server_cannot_join(tmp_path):
    for other in (tf.TensorSpec([]), tf.TensorSpec([None, None])):
        fn = lambda x, other: x * (other.sum(1, keepdims=True) if other.ndim else other)
        report = jax2tf.save(tmp_path, fn, [ROWS, other], batch_buckets=[4])
        assert not report.serving_flags and len(next(warmup(tmp_path))[2]["x"]) == 4


def test_a_batch_is_padded_to_the_next_bucket_or_multiple():
    seen = []
    run = padded(lambda xs: seen.append(len(xs[0])) or xs[:1], function(jnp.sin, ROWS), [2, 8])
    for rows in (0, 1, 2, 3, 8, 9, 17):
        assert_same(run([tf.constant(floats(rows, 4))]), floats(rows, 4))
    assert seen == [0, 2, 2, 8, 8, 16, 24]
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = run([x])
    slope = tape.gradient(y, x)
    assert isinstance(slope, tf.Tensor) and (slope.numpy() == 1).all()


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: x - x.mean(0), r"reduce_sum at .*test_rows.py:\d+ combines"),
        (lambda x: x / jnp.maximum(1e3, abs(x).max()), "reduce_max"),  # no example shows this
        (lambda x: x @ (x.T @ x), "dot_general"),
        (lambda x: x.sum(), "no batch size that leads"),
        (lambda x: x @ x.T, "no batch size that leads"),
        (lambda x: x - x[0], r" at .*test_rows.py:\d+"),
        (lambda x: x * x.shape[0], "the size of the batch"),
    ],
)
def test_buckets_are_refused_when_rows_mix(tmp_path, fn, reason):
    with pytest.raises(jax2tf.ModelError, match=reason):
        jax2tf.save(tmp_path / "model", fn, [ROWS], batch_buckets=[8])
    assert not list(tmp_path.iterdir())


def test_mixed_rows_save_without_batching(tmp_path):
    report = jax2tf.save(tmp_path, lambda x: jnp.roll(x, 1, 0), [ROWS], examples=[X[:1]])
    assert report.signatures["serving_default"].rows_independent is False
    assert not (tmp_path / BATCHING_FILE).exists() and not report.serving_flags


def test_examples_that_keep_rows_apart_prove_nothing(tmp_path):
    totals = lambda group, value: jax.ops.segment_sum(value, group, 100)[group]
    specs = [tf.TensorSpec([None], tf.int32), tf.TensorSpec([None])]
    report = jax2tf.save(tmp_path, totals, specs, examples=[([3, 5, 9], [1.0, 2.0, 3.0])])
    assert report.signatures["serving_default"].rows_independent is False


def test_the_user_may_say_what_cannot_be_proved(tmp_path):
    ids = tf.TensorSpec([None], tf.int32)
    unsorted = lambda x: jnp.sort(x)[jnp.argsort(jnp.argsort(x))]
    save = lambda fn, **options: jax2tf.save(tmp_path, fn, [ids], examples=[[3, 1, 2]], **options)
    assert "requests must not share a batch: sort at" in str(save(unsorted))
    report = save(unsorted, independent_rows=True, batch_buckets=[4])
    assert report.signatures["serving_default"].rows_independent and report.serving_flags
    assert "independent_rows is False" in str(save(lambda x: -x, independent_rows=False))
    for fn, cause in ((jnp.sort, "row 0 of an example"), (jnp.sum, "no batch size")):
        with pytest.raises(jax2tf.ModelError, match=f"independent_rows is True, but .*{cause}"):
            save(fn, independent_rows=True)


def test_a_loop_for_each_row_keeps_them_apart():
    halve = lambda row: lax.while_loop(lambda v: v.sum() > 1, lambda v: v / 2, row)
    assert mixing_in_program(function(lambda x: (jax.vmap(halve)(x), x.sum())[0], ROWS)) is None


def test_warm_up_leaves_the_state_as_it_was_saved(tmp_path):
    count = jax.new_ref(jnp.float32(0))

    def counted(x):
        count[...] += 1
        return x * count[...]

    report = jax2tf.save(tmp_path, counted, [ROWS])
    assert list(report.signatures) == ["serving_default"]
    call = (tmp_path, "serving_default", {"x": X})
    *warm, first, second = cpp_loader.run_all([*warmup(tmp_path), call, call])
    assert [answer["output_0"].shape for answer in warm] == [(1, 4)]
    assert_same([first, second], [X, 2 * X])


@pytest.mark.parametrize(
    ("shapes", "constraints", "holds"),
    [
        (None, (), lambda b, n, m: n != m),
        (["2*b + 1, n", "_, 3*n"], (), lambda b, n, m: b % 2 and m == 3 * n),
        (["b, n", "_, m"], ["n >= 300", "m >= n + 2", "b >= 4"], lambda b, n, m: m - 2 >= n >= 300),
        (["b, n", "_, m"], ["mod(n, 12) == 0"], lambda b, n, m: n % 12 == 0),
        (["b, n", "n, m"], ["m <= 3"], lambda b, n, m: n == 2 and m <= 3),
    ],
)
def test_made_up_examples_meet_the_shapes(shapes, constraints, holds):
    specs = tf.TensorSpec([None, None], tf.complex64), tf.TensorSpec([2, None], tf.bool)
    options = {"polymorphic_shapes": shapes, "polymorphic_constraints": constraints}
    traced = function(lambda x, y: x.sum() + y.sum(), *specs, **options)
    for request in examples.requests(traced):
        assert examples.is_accepted(traced, request)
        assert holds(*request["x"].shape, request["y"].shape[1])


def test_a_second_batch_size_is_added_only_if_the_model_takes_it():
    sizes = lambda **options: [
        len(r["x"]) for r in examples.requests(function(lambda x: -x, ROWS, **options))
    ]
    assert sizes(examples=[X]) == [5, 1]
    assert sizes(examples=[X[:1]]) == [1, 2]
    assert sizes(examples=[X, X[:2]]) == [5, 2]
    assert sizes(examples=[X], polymorphic_constraints=["batch >= 2"]) == [5]
