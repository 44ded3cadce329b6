"""What `save` refuses, and the differences from JAX that it accepts."""

import itertools
import os

import jax
import jax.numpy as jnp
import pytest
import tensorflow as tf

import jax2tf
from jax2tf.primitives.emit import registry
from tests.support.saving import (
    PARAMS,
    ROWS,
    X,
    dense,
    floats,
)

TABLE = floats(50, 40)


def test_bfloat16_reports_its_error_and_refuses_a_ruined_model(tmp_path):
    report = jax2tf.save(tmp_path, dense, [ROWS], PARAMS, precision="bfloat16")
    assert 1e-4 < report.largest_error < 0.05 and "in bfloat16" in str(report)
    assert {weight.dtype for weight in report.weights.values()} == {"bfloat16"}
    kernel = 1000 + floats(4, 6)
    with pytest.raises(jax2tf.VerificationError, match="ruins this model: output 'output_0'"):
        jax2tf.save(tmp_path, lambda x: jnp.sin(x @ kernel), [ROWS], precision="bfloat16")


def test_a_wrong_conversion_is_not_published(tmp_path, monkeypatch):
    apply_rule = registry.apply_rule

    def wrong_at_one_size(op, ctx, operands, params):
        (result,) = apply_rule(op, ctx, operands, params)
        return [result + 1e-2 * tf.cast(tf.shape(result)[0] > 1, tf.float32)]

    monkeypatch.setattr("jax2tf.primitives.emit.interpreter.apply_rule", wrong_at_one_size)
    with pytest.raises(jax2tf.VerificationError, match=r"x\[2, 4\].* differs from JAX"):
        jax2tf.save(tmp_path / "model", lambda x: jnp.sin(x), [ROWS], examples=[(X[:1],)])
    assert not os.listdir(tmp_path)


def test_what_rounding_decides_in_jax_too_does_not_fail_a_save(tmp_path):
    def fn(x):
        saturated = jnp.tanh(8 + x @ TABLE[:4] / 4)
        return saturated.argmax(1), (1 - saturated) * 1e7, (x + 1e3) ** 2 - 1e6 - 2e3 * x

    assert "turns on rounding" in jax2tf.save(tmp_path, fn, [ROWS]).warnings[0]


@pytest.mark.slow
def test_signs_of_eigenvectors_are_open_but_what_they_build_is_not(tmp_path):
    def fn(x):
        (values, vectors), (u, s, vt) = jnp.linalg.eigh(x @ x.T), jnp.linalg.svd(x)
        exact = {"values": values, "rebuilt": u[:, :4] * s @ vt}
        return exact | {"open": (vectors, u, vt, jnp.linalg.eig(x[:4]))}

    report = jax2tf.save(tmp_path, fn, [tf.TensorSpec([5, 4])], examples=[X])
    sensitive = [text for text in report.warnings if "eigenvectors." in text]
    assert sensitive and all(text.startswith("output 'open_") for text in sensitive)


def test_random_stage_is_compared_by_shape_and_says_so(tmp_path):
    sample = lambda logits: tf.random.categorical(logits, 20)
    report = jax2tf.save(tmp_path, jnp.sin, [ROWS], postprocess=sample)
    assert report.largest_error is None and "random numbers" in report.warnings[0]


@pytest.mark.parametrize(("name", "cause"), [("a[1]", "square brackets"), ("a\\b", "backslash")])
def test_a_path_that_tensorflow_could_not_load_from(tmp_path, monkeypatch, name, cause):
    with pytest.raises(jax2tf.ModelError, match=cause):
        jax2tf.save(tmp_path / name, jnp.sin, [ROWS])
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / name)
    with pytest.raises(jax2tf.ModelError, match=cause):
        jax2tf.save("model", jnp.sin, [ROWS])


def calling_back(x):
    return jax.pure_callback(abs, x, x)


SIN = {"fn": jnp.sin, "inputs": [ROWS]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "tflite"}, "backend must be one of"),
        ({"precision": "int4"}, "precision must be"),
        ({"precision": "bfloat16", "backend": "xla"}, "precision needs plain ops"),
        ({"precision": "bfloat16", "trainable": True}, "precision is for inference"),
        ({"min_tf_version": "2.3"}, "2.15 or newer"),
        ({"platforms": "cuda"}, "platforms must be a sequence"),
        ({"batch_buckets": [0, 8]}, "batch_buckets must list"),
        ({"tolerance": -1}, "tolerance must be a number"),
        ({"tolerance": {"y": 1}}, r"tolerance names 'y', but the outputs are \['output_0'\]"),
        ({"version": "latest"}, "version must be a whole number"),
        ({"fn": {}}, "dict of signatures is empty"),
        ({"fn": {"a b": jnp.sin}}, "'a b' as the name of a signature"),
        ({"fn": 3}, "fn must be callable"),
        ({"fn": calling_back}, r"pure_callback at .*test_refusals.py:\d+ calls back into Python"),
        ({"fn": lambda x: "yes"}, "fn returns a str"),
        ({"fn": lambda x: None}, "no outputs"),
        ({"inputs": None}, "inputs is missing"),
        ({"inputs": [(None, 4)]}, "inputs must hold tf.TensorSpecs"),
        ({"inputs": [tf.TensorSpec(None)]}, "unknown rank"),
        ({"inputs": [tf.TensorSpec([], tf.string)]}, "Turn it into numbers in preprocess"),
        ({"inputs": [tf.TensorSpec([], name="a:0")]}, "'a:0' as the name of an input"),
        ({"inputs": [tf.TensorSpec([], name="a")] * 2}, "inputs 'a' and 'a' have one name"),
        ({"fn": lambda x, X: x, "inputs": [ROWS] * 2}, "inputs 'x' and 'X' have one name"),
        ({"inputs": [tf.TensorSpec([], name="class")]}, "Python keyword"),
        (
            {"preprocess": lambda x: tf.ensure_shape(tf.numpy_function(abs, [x], x.dtype), [None])},
            "preprocess calls tf.py_function",
        ),
        ({"preprocess": tf.RaggedTensor.from_tensor}, "preprocess returns a RaggedTensor"),
        ({"postprocess": lambda y: {}}, "postprocess returns no tensors"),
        ({"preprocess": lambda x: tf.gather(x, [9])}, "made-up inputs.*Pass examples"),
        (
            {"preprocess": tf.io.decode_image, "inputs": [tf.TensorSpec([], tf.string)]},
            "preprocess gives 'x' an unknown rank",
        ),
        (
            {"fn": lambda a, b: a - b, "inputs": [tf.TensorSpec([], name=name) for name in "ba"]},
            "passed by position",
        ),
        ({"fn": lambda x: x / len(x)}, r"sizes left open, as in 'x' \(batch, 4\)"),
        ({"fn": lambda x: x @ X}, "^dot_general requires"),
        ({"examples": X}, "examples is an array"),
        ({"examples": []}, "examples is empty"),
        ({"examples": [(X, X)]}, r"examples\[0\] does not have the structure"),
        ({"examples": [X, X.T]}, r"'x' in examples\[1\] has shape \(4, 5\)"),
        ({"examples": [(["a"],)]}, "is no float32 array"),
        ({"examples": [X], "inputs": [tf.TensorSpec([None, 4], tf.int32)]}, "are no int32"),
        ({"examples": [X], "polymorphic_shapes": ["2*b, 4"]}, "input 'x' has shape"),
        ({"examples": itertools.repeat(X)}, "more than 1000"),
        ({"polymorphic_constraints": ["batch <= 3", "mod(batch, 8) == 5"]}, "Pass examples"),
    ],
)
def test_bad_arguments_name_the_cause_and_write_nothing(tmp_path, arguments, message):
    with pytest.raises((jax2tf.Error, ValueError, TypeError), match=message):
        jax2tf.save(tmp_path / "model", **SIN | arguments)
    assert not os.listdir(tmp_path)


def test_python_code_in_call_tf_is_refused_before_it_runs(tmp_path):
    seen = []
    record = lambda x: tf.numpy_function(lambda x: seen.append(x) or x, [x], x.dtype)
    fn = jax2tf.call_tf(lambda x: tf.ensure_shape(record(x), x.shape))
    with pytest.raises(jax2tf.ConversionError, match=r"call_tf\(<lambda>\) calls tf.py_function"):
        jax2tf.save(tmp_path / "model", jax.jit(fn), [X])
    backward = jax.custom_vjp(lambda x: x)
    backward.defvjp(lambda x: (x, None), lambda _, slope: (fn(slope),))
    with pytest.raises(jax2tf.ConversionError, match=r"the gradient calls tf\.py_function"):
        jax2tf.save(tmp_path / "model", backward, [X], trainable=True)
    assert not seen
