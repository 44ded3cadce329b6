"""Registering rules, and the table of them in the manual."""

import jax
import numpy as np
import pytest
import tensorflow as tf
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jax2tf
from jax2tf.primitives import Declined, rule
from jax2tf.primitives.emit.registry import RULES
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


def convert(primitive, backend="tf", x=X, **params):
    return jax2tf.convert(lambda x: primitive.bind(x, factor=3, **params), backend=backend)(x)


def test_a_primitive_without_a_rule_is_named_with_its_line(scale):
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


def test_the_manual_lists_the_current_rules():
    page = coverage.PAGE.read_text()
    assert page == coverage.updated(page), "run: python -m tests.support.coverage"
