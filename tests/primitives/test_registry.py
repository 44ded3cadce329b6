"""Registering rules, and the table of them in the manual."""

import subprocess
import sys

import jax
import numpy as np
import pytest
import tensorflow as tf
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jax2tf
from jax2tf.primitives import Declined, rule
from jax2tf.primitives.ir import traits
from jax2tf.primitives.rules import RULES
from tests.support import coverage

X = np.float32([1, -2, 3])


@pytest.fixture
def scale():
    """A primitive of a user's own, whose rule is forgotten after the test."""
    primitive = Primitive("scale")
    primitive.def_abstract_eval(lambda x, **params: x)
    primitive.def_impl(lambda x, factor, **params: x * factor)
    mlir.register_lowering(primitive, mlir.lower_fun(primitive.impl, multiple_results=False))
    yield primitive
    RULES.pop("scale", None)
    traits.DECLARED_ELEMENTWISE.pop("scale", None)


def convert(primitive, backend="tf", x=X, **params):
    return jax2tf.convert(lambda x: primitive.bind(x, factor=3, **params), backend=backend)(x)


def test_a_primitive_without_a_rule_is_named_with_its_line(scale):
    lowering = mlir.lower_fun(scale.impl, multiple_results=False)
    mlir.register_lowering(scale, lambda *args, **params: lowering(*args, **params))
    with pytest.raises(jax2tf.ConversionError, match=r"scale at .*test_registry.py:\d+"):
        convert(scale)


@pytest.mark.parametrize("by_name", [True, False])
def test_a_rule_of_ones_own(scale, by_name):
    rule("scale" if by_name else scale)(lambda ctx, x, *, factor: x * factor)
    np.testing.assert_array_equal(convert(scale), X * 3)


def test_a_rule_written_in_jax_with_symbolic_shapes(scale):
    rule(scale)(lambda ctx, x, factor: ctx.lower(lambda x: x * factor, x))
    fn = jax2tf.convert(lambda x: scale.bind(x, factor=3), polymorphic_shapes=["b"], backend="tf")
    np.testing.assert_array_equal(tf.function(fn, [tf.TensorSpec([None])])(X), X * 3)


def test_a_rule_can_ask_for_a_wider_type(scale):
    @rule(scale, widen=[tf.float16])
    def _scale(ctx, x, *, factor):
        assert x.dtype == tf.float32 == ctx.out_aval.dtype
        return x * factor

    assert convert(scale, x=X.astype(np.float16)).dtype == tf.float16


def test_an_unknown_parameter_is_refused_or_left_to_xla(scale):
    rule(scale)(lambda ctx, x, *, factor: x)
    with pytest.raises(jax2tf.ConversionError, match="parameter mode='exact'"):
        convert(scale, mode="exact")
    np.testing.assert_array_equal(convert(scale, "auto", mode="exact"), X * 3)


def test_a_rule_can_decline(scale):
    @rule(scale)
    def _scale(ctx, x, *, factor):
        raise Declined("odd factors are hard")

    with pytest.raises(jax2tf.ConversionError, match="odd factors are hard"):
        convert(scale)


@pytest.mark.parametrize("wrong", [lambda x: None, lambda x: [x, x], lambda x: x[:1], tf.size])
def test_a_wrong_result_names_the_rule(scale, wrong):
    rule(scale)(lambda ctx, x, *, factor: wrong(x))
    with pytest.raises(TypeError, match="the rule for scale"):
        convert(scale)


def test_the_decorator_needs_a_primitive():
    with pytest.raises(TypeError, match="primitives or their names"):
        rule(jax.lax.sin)


def test_the_passes_know_which_of_our_rules_are_elementwise():
    ours = [name for names in coverage.rules_by_family().values() for name in names]
    assert {name for name in ours if RULES[name].elementwise} == traits.ELEMENTWISE


@pytest.mark.parametrize(("elementwise", "size"), [(True, 1), (False, 2)])
def test_only_an_elementwise_rule_is_spared_a_broadcast(scale, elementwise, size):
    @rule(scale, elementwise=elementwise)
    def _scale(ctx, x, *, factor):
        assert x.shape == (size, 3)
        return x * factor

    fn = lambda x: scale.bind(jax.numpy.broadcast_to(x, (2, 3)), factor=3)
    np.testing.assert_array_equal(jax2tf.convert(fn, backend="tf")(X), [X * 3] * 2)


def test_the_passes_import_without_tensorflow():
    code = "import sys, jax2tf.primitives.passes.pipelines; assert 'tensorflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_manual_lists_the_current_rules():
    page = coverage.PAGE.read_text()
    assert page == coverage.updated(page), "run: python -m tests.support.coverage"
