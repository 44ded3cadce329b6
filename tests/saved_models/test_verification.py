"""Each output is held to the user's own function, and what was not compared is said to be so."""

import math
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jax2tf
from jax2tf.primitives.rules import RULES
from jax2tf.saved_models.store import records
from jax2tf.saved_models.verify.replay import verify
from tests.support.saving import ROWS, X, assert_same, floats, reloaded


@pytest.fixture
def wrong():
    """Makes a JAX function whose conversion is another, TensorFlow function."""
    names = []

    def make(in_jax, in_tensorflow):
        primitive = Primitive(f"wrong_{len(names)}")
        primitive.def_impl(in_jax)
        primitive.def_abstract_eval(lambda x: x)
        mlir.register_lowering(primitive, mlir.lower_fun(in_jax, multiple_results=False))
        jax2tf.primitives.rule(primitive.name)(lambda ctx, x: in_tensorflow(x))
        names.append(primitive.name)
        return primitive.bind

    yield make
    for name in names:
        del RULES[name]


def rough(x):
    return jnp.sin(x.astype(jnp.bfloat16)).astype(jnp.float32)


def test_one_random_output_does_not_excuse_the_others(tmp_path):
    after = lambda y: {"logits": y, "sample": tf.random.categorical(y, 1)}
    for name, scale in (("a", 1), ("b", 1000)):
        weights = scale * floats(4, 8)
        report = jax2tf.save(
            tmp_path / name, lambda w, x: x @ w, [ROWS], weights, postprocess=after
        )
    assert len(report.warnings) == 1 and "output 'sample'" in report.warnings[0]
    said = str(verify(tmp_path / "a"))
    assert "not compared: serving_default/sample." in said and "verified" not in said
    shutil.copytree(tmp_path / "b/variables", tmp_path / "a/variables", dirs_exist_ok=True)
    with pytest.raises(jax2tf.VerificationError, match="output 'logits'"):
        verify(tmp_path / "a")


def test_a_model_with_only_random_outputs_is_not_called_verified(tmp_path):
    jax2tf.save(tmp_path, jnp.sin, [ROWS], postprocess=lambda y: tf.random.categorical(y, 20))
    assert "no output's values could be compared" in str(verify(tmp_path))


@pytest.mark.parametrize("excuse", ["bfloat16", "loop", "weights", "preprocess", "call_tf"])
def test_an_imprecise_output_does_not_excuse_a_precise_one(tmp_path, wrong, excuse):
    off = wrong(jnp.negative, lambda x: -1.01 * x)
    noise = lambda x: x + tf.random.normal([4])
    half = floats(4).astype(jnp.bfloat16)
    step = lambda carry, _: ((rough(carry[0]), off(carry[1])), None)
    fn, options = {
        "bfloat16": (lambda x: (rough(x), off(x)), {}),
        "loop": (lambda x: lax.scan(step, (x, x), length=1)[0], {}),
        "weights": (lambda w, x: (x, off(x * w.astype(jnp.float32))), {"params": half}),
        "preprocess": (lambda a, b: (a, off(b)), {"preprocess": lambda x: (noise(x), x)}),
        "call_tf": (lambda x: (jax2tf.call_tf(noise)(x), off(x)), {}),
    }[excuse]
    with pytest.raises(jax2tf.VerificationError, match=r"output 'output_1' .* differs"):
        jax2tf.save(tmp_path, fn, [tf.TensorSpec([3, 4])], **options)


def test_randomness_reaches_outputs_through_state(tmp_path):
    last = jax.new_ref(jnp.zeros(4))

    def remember(x):
        last[...] = x[0]
        return x.shape[0]

    signatures = {
        "write": jax2tf.Signature(remember, preprocess=lambda x: x + tf.random.normal([4])),
        "read": lambda x: x + last[...],
    }
    (warning,) = jax2tf.save(tmp_path, signatures, [tf.TensorSpec([2, 4])]).warnings
    assert "of signature 'read' depends on TensorFlow's random numbers" in warning


@pytest.mark.parametrize(
    "around", [lambda log, x: log(x - 5), lambda log, x: jnp.concatenate([x, log(-x - 8)], 1)]
)
def test_nan_on_both_sides_verifies_nothing(tmp_path, wrong, around):
    log = wrong(jnp.log, lambda x: 100 * tf.math.log(x))
    with pytest.raises(jax2tf.VerificationError, match="differs from JAX"):
        jax2tf.save(tmp_path, lambda x: around(log, x), [ROWS], backend="tf")
    assert not jax2tf.save(tmp_path, lambda x: around(jnp.log, x), [ROWS]).warnings


@pytest.mark.parametrize(
    ("hide", "postprocess"),
    [
        (lambda y: y.argmax(1), None),
        (jax.jit(lambda y: jnp.where(y > 0, 1.0, 2.0)), None),
        (lambda y: y, lambda y: tf.as_string(tf.argmax(y, 1))),
    ],
)
def test_what_is_computed_from_nan_verifies_nothing(tmp_path, wrong, hide, postprocess):
    log = wrong(jnp.log, lambda x: -tf.math.log(x))
    save = lambda fn, **options: jax2tf.save(tmp_path, fn, [X], postprocess=postprocess, **options)
    with pytest.raises(jax2tf.VerificationError, match="differs from JAX"):
        save(lambda x: hide(log(x - 5)), backend="tf")
    with pytest.raises(jax2tf.VerificationError, match="what it is computed from"):
        save(lambda x: hide(jnp.log(x - 5)), examples=[X])


def test_an_output_without_numbers_is_refused_or_named(tmp_path):
    fn = lambda x: {"none": jnp.log(-1 - x**2), "some": jnp.log(x * np.float32([1, -1, 1, 1]))}
    with pytest.raises(jax2tf.VerificationError, match=r"'none' .* only NaN.* Pass examples"):
        jax2tf.save(tmp_path, fn, [ROWS])
    report = jax2tf.save(tmp_path, fn, [ROWS], tolerance={"none": math.inf})
    assert "'none' of signature 'serving_default' was not compared" in report.warnings[0]
    assert "'some' of signature 'serving_default' holds NaN" in report.warnings[1]


@pytest.mark.parametrize("save", [jax2tf.save, jax2tf.save_tflite])
def test_tolerance_is_the_largest_error_that_is_accepted(tmp_path, wrong, save):
    off = wrong(jnp.negative, lambda x: 0.01 - x)
    fn = lambda x: {"off": off(x), "right": -x}
    for tolerance in (None, 0.009, {"right": 1}):
        with pytest.raises(jax2tf.VerificationError, match="output 'off'"):
            save(tmp_path / "m", fn, [ROWS], tolerance=tolerance)
    for tolerance in (0.011, {"off": 0.011}):
        report = save(tmp_path / "m", fn, [ROWS], tolerance=tolerance)
        assert report.largest_error == pytest.approx(0.01, 1e-3)


def test_tolerance_also_rules_a_reduced_precision(tmp_path):
    kernel = 1000 + floats(4, 6)
    save = lambda fn, tolerance: jax2tf.save(
        tmp_path, fn, [ROWS], precision="bfloat16", tolerance=tolerance
    )
    assert save(lambda x: jnp.sin(x @ kernel), 2).largest_error > 0.1
    assert verify(tmp_path).largest_error > 0.1
    with pytest.raises(jax2tf.VerificationError, match="differs from JAX"):
        save(lambda x: x @ kernel, 1e-3)


def test_labels_in_a_reduced_precision_are_still_compared(tmp_path):
    fn = lambda w, x: (x @ w).argmax(-1)
    for seed, name in enumerate("ab"):
        jax2tf.save(tmp_path / name, fn, [ROWS], floats(4, 100, seed=seed), precision="bfloat16")
    assert "is verified" in str(verify(tmp_path / "a"))
    shutil.copytree(tmp_path / "b/variables", tmp_path / "a/variables", dirs_exist_ok=True)
    with pytest.raises(jax2tf.VerificationError, match="differs from JAX"):
        verify(tmp_path / "a")
    # Earlier releases stored a slack that accepts any label.
    cases = records.read_cases(tmp_path / "a")
    for case in cases:
        case.slack = {"output_0": np.array(4.0)}
    records.write_cases(tmp_path / "a", cases)
    assert "no output's values could be compared" in str(verify(tmp_path / "a"))


def test_the_reference_has_none_of_our_edits(tmp_path, monkeypatch):
    """A fault in finding closed-over weights must not be on both sides of the comparison."""
    kernel, other = floats(4, 6), floats(4, 6, seed=1)
    monkeypatch.setattr(
        "jax2tf.saved_models.capture.closed_over.buffer_key", lambda array: array.shape
    )
    with pytest.raises(jax2tf.VerificationError, match="differs from JAX"):
        jax2tf.save(tmp_path, lambda x: x @ kernel - x @ other, [ROWS])


WRAPPERS = {
    "scan": lambda f: lambda x, step=lambda h, _: (f(h), None): lax.scan(step, x, length=1)[0],
    "cond": lambda f: lambda x: lax.cond(x[0, 0] < 1e9, f, jnp.sin, x),
    "loop": lambda f: lambda x, step=lambda _, h: f(h): lax.fori_loop(0, 1, step, x),
    "remat": jax.checkpoint,
    "jit": jax.jit,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_second_save_has_the_new_weights(tmp_path, wrapper):
    params = {"w": jnp.ones(4)}
    fn = WRAPPERS[wrapper](lambda x: x * params["w"])
    for scale in (1, 2):
        params["w"] = jnp.full(4, scale, jnp.float32)
        assert_same(reloaded(tmp_path, fn, [X])(X), scale * X)


def test_a_save_does_not_make_the_training_step_compile_again(tmp_path):
    traces = []
    step = jax.jit(lambda x: traces.append(1) or -x)
    step(X)
    jax2tf.save(tmp_path, jnp.sin, [ROWS])
    step(X)
    assert len(traces) == 1
