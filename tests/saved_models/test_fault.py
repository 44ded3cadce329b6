"""A failed verification names the first equation at which the two sides part."""

import pickle
import re
import threading
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from flax import linen as nn
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

import jax2tf
from jax2tf.primitives.ir.traits import DECLARED_ELEMENTWISE
from jax2tf.primitives.rules import RULES
from jax2tf.saved_models.runtime.litert import LiteRtEngine
from jax2tf.saved_models.runtime.onnx import OnnxEngine
from jax2tf.saved_models.verify.fault import explain, search
from tests.support.saving import ROWS, floats

sine_p = Primitive("sine")
sine_p.def_impl(jnp.sin)
sine_p.def_abstract_eval(lambda x: x)
# A bare `lower_fun` would give it plain ops without a rule.
mlir.register_lowering(sine_p, lambda ctx, x: mlir.lower_fun(jnp.sin, False)(ctx, x))
batching.defvectorized(sine_p)

FIXED = tf.TensorSpec([2, 4])


def sine(x):
    with jax.named_scope("culprit"):
        return sine_p.bind(x)


SINE = rf"first part at sine at \S*test_fault.py:{sine.__code__.co_firstlineno + 2} \(in "


@pytest.fixture
def convert_as():
    with mock.patch.dict(RULES), mock.patch.dict(DECLARED_ELEMENTWISE):
        yield lambda name, rule: jax2tf.primitives.rule(name)(rule)


@pytest.fixture
def failure(tmp_path, convert_as):
    """The message of an export, in which `sine` is 0.02 too large."""
    convert_as("sine", lambda ctx, x: tf.sin(x) + 0.02)

    def export(fn, spec=FIXED, save=jax2tf.save, **options):
        with pytest.raises(jax2tf.VerificationError) as caught:
            save(tmp_path / "m", fn, [spec], **options)
        assert not (tmp_path / "m").exists()
        return str(pickle.loads(pickle.dumps(caught.value)))

    return export


def blocks(x):
    for i in range(6):
        with jax.named_scope(f"block{i}"):
            x = x + (sine if i == 3 else jnp.tanh)(x @ floats(4, 4, seed=i))
    return x


def test_a_wrong_rule_is_traced_to_its_layer(failure):
    text = failure(blocks, ROWS, backend="tf")
    assert "output 'output_0' of signature 'serving_default' differs from JAX" in text
    assert re.search(SINE + r"block3/culprit\): .* an error of 0.02\. .* in its rule", text)


class Block(nn.Module):
    activation: object

    @nn.compact
    def __call__(self, x):
        return self.activation(nn.Dense(4)(x))


@pytest.mark.slow
def test_the_path_leads_through_modules_and_jit(failure):
    net = nn.Sequential([Block(nn.relu), Block(jax.jit(sine)), Block(nn.relu)])
    params = net.init(jax.random.key(0), floats(2, 4))
    text = failure(jax.jit(lambda p, x: net.apply(p, x) + x), params=params)
    assert re.search(SINE + r"Sequential/layers_1/culprit\)", text)


def in_scan(x):
    step = lambda h, i: (lax.cond(i == 2, sine, jnp.cos, h + 1), h)
    return lax.scan(step, x, jnp.arange(4), reverse=True)[1]


def in_while(row):
    step = lambda s: (s[0] + 1, s[1] + sine(s[1]) + jax.random.uniform(key))
    key = jax.random.key(row[0].astype(int))
    return lax.while_loop(lambda s: s[0] < 2 + 3 * abs(row[0]), step, (0, row))[1]


@pytest.mark.parametrize(
    ("fn", "spec", "when"),
    [(in_scan, ROWS, "step 2 of the scan"), (jax.vmap(in_while), FIXED, "step 0 of the while")],
)
def test_a_fault_in_a_loop_or_a_branch(failure, fn, spec, when):
    assert re.search(SINE + rf"culprit\): in {when}, .* an error of 0.02\.", failure(fn, spec))


@pytest.mark.slow
def test_the_first_of_many_small_faults_is_named(failure, monkeypatch):
    monkeypatch.setattr(search, "_OVERLAP", 1)

    def fn(x):
        for i in range(4):
            with jax.named_scope(f"block{i}"):
                x = x + 0.01 * sine(x)
        return x

    assert re.search(SINE + "block0", failure(fn, tolerance=5e-4))


@pytest.mark.slow
def test_a_difference_that_does_no_harm_is_passed_over(failure, convert_as):
    convert_as("neg", lambda ctx, x: x)
    assert re.search(SINE, failure(lambda x: sine(jax2tf.call_tf(tf.cos)(-x)), ROWS))


def test_a_wrong_fused_op_is_traced_to_its_pass(failure, convert_as):
    convert_as("fused.leaky_relu", lambda ctx, x, *, slope: tf.maximum(x, 2 * slope * x))

    def fn(x):
        with jax.named_scope("gate"):
            x = jax.nn.leaky_relu(jnp.tanh(x) - 2, 0.1)
        return jnp.exp(x)

    text = failure(lambda x: lax.scan(lambda h, _: (fn(h), None), x, length=2)[0])
    assert re.search(r"select_n at \S*test_fault.py:\d+ \(in gate\): in step 0", text)
    assert "the pass 'fuse activations'" in text


@pytest.mark.slow
def test_a_rule_that_is_wrong_only_for_open_sizes(failure, convert_as):
    convert_as("sine", lambda ctx, x: tf.sin(x) if x.shape[0] else tf.sin(x)[:1])
    text = failure(lambda x: jnp.exp(sine(x)), ROWS, backend="tf")
    assert re.search(SINE + r".*has shape \(1, 4\), where JAX gives \(3, 4\)", text)


@pytest.mark.slow
def test_a_program_with_a_check_and_a_print(failure):
    def fn(x):
        jax.debug.print("{}", x)
        return sine(eqx.error_if(x, (x > 100).any(), "too large"))

    assert re.search(SINE, failure(fn, ROWS))


@pytest.mark.slow
def test_a_fault_that_shows_only_in_the_next_request(failure):
    last = jax.new_ref(jnp.zeros((2, 4)))

    def fn(x):
        before, last[...] = last[...], sine(x)
        return before + x

    assert re.search(SINE, failure(fn))


@pytest.mark.slow
def test_a_lower_precision_does_not_take_the_blame(failure):
    fn = lambda x: (sine(x) - jnp.sin(x)) @ floats(4, 4)
    assert re.search("ruins this model.*\n.*" + SINE, failure(fn, precision="bfloat16"))


@pytest.mark.slow
def test_rounding_is_called_rounding(failure, convert_as):
    convert_as("sine", lambda ctx, x: tf.sin(x) * (1 + 1e-6))
    assert "only rounding" in failure(sine, tolerance=0)


@pytest.mark.slow
def test_a_wrong_rule_in_a_tflite_file(failure):
    assert re.search(SINE + r"block3.* in its rule", failure(blocks, save=jax2tf.save_tflite))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "save", "runtime"),
    [(LiteRtEngine, jax2tf.save_tflite, "TFLite"), (OnnxEngine, jax2tf.save_onnx, "ONNX")],
)
def test_a_wrong_kernel_in_another_runtime(failure, monkeypatch, engine, save, runtime):
    def answer(*request):
        return {name: np.where(y > 1000, 2 * y, y) for name, y in right(*request).items()}

    right = engine.__call__
    monkeypatch.setattr(engine, "__call__", answer)
    text = failure(lambda x: jnp.exp(jnp.tanh(x) + 9) / 2, ROWS, save)
    assert re.search(f"first part at exp at .* {runtime}'s converter or runtime", text)


@pytest.mark.parametrize("backend", ["tf", "xla"])
@pytest.mark.slow
def test_a_fault_that_no_equation_has(failure, monkeypatch, backend):
    answer = lambda engine, signature, inputs: {"output_0": inputs["x"]}
    monkeypatch.setattr("jax2tf.saved_models.verify.replay.OnTrial.__call__", answer)
    text = failure(lambda x: jnp.cos(x), backend=backend)
    assert re.search("gives? JAX's values. The fault is in how the model was saved", text)


def test_a_search_that_fails_or_never_ends_hides_nothing(failure, monkeypatch):
    monkeypatch.setattr(search, "from_jaxpr", lambda jaxpr: 1 / 0)
    assert re.search("differs from JAX.*\n.*failed: ZeroDivisionError", failure(sine))
    released = threading.Event()
    monkeypatch.setattr(search, "from_jaxpr", lambda jaxpr: released.wait())
    monkeypatch.setattr(explain, "_SECONDS", 0.1)
    monkeypatch.setattr(explain, "_TIMES_THE_EXPORT", 0)
    try:
        assert re.search("differs from JAX.*\n.*was stopped", failure(sine))
    finally:
        released.set()


def test_a_conversion_error_names_the_modules(tmp_path):
    def fn(x):
        for i in range(5):
            with jax.named_scope(f"b{i}"):
                x = jax.vmap(sine)(x)
        return x

    paths = r"\(in b0/culprit, b1/culprit, b2/culprit and 2 more\): it has no rule"
    with pytest.raises(jax2tf.ConversionError, match=rf"sine at \S*test_fault.py:\d+ {paths}"):
        jax2tf.save(tmp_path, fn, [FIXED], backend="tf")
