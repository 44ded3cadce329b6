"""Saving a function that checks its values, or prints them."""

import concurrent.futures

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax
from jax.experimental import checkify

import jax2tf
from jax2tf.primitives.ir import profiles
from jax2tf.primitives.program import Program
from jax2tf.saved_models.runtime.batching import Batching
from jax2tf.saved_models.runtime.engine import EngineError
from jax2tf.saved_models.runtime.session import SessionEngine
from jax2tf.saved_models.verify.rows.proof import mixing_in_program
from tests.saved_models.test_rows import function, warmup
from tests.support import cpp_loader
from tests.support.saving import ROWS, assert_same, reloaded

GOOD = np.full((3, 4), 20, np.float32)
BAD = np.concatenate([GOOD, -GOOD[:1]])


def large(x):
    """Zeros fail it, and so do the usual made-up values."""
    return eqx.error_if(x, x < 5, "too small")


def drift(x):
    return lax.fori_loop(0, 100, lambda _, x: x + 0.01 * jnp.sin(large(x)), x)


def fails():
    return pytest.raises(tf.errors.InvalidArgumentError, match="too small")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return jax2tf.save(tmp_path_factory.mktemp("checks") / "drift", drift, [ROWS])


@pytest.mark.parametrize("with_xla", [True, False])
def test_both_forms_check_real_rows_and_no_others(report, with_xla):
    assert report.signatures["serving_default"].xla_form.pads and not report.warnings
    model = tf.saved_model.load(report.path)
    model.xla_works.assign(with_xla)
    for x in (GOOD[:0], GOOD[:1], GOOD):
        assert_same(model(x), jax.jit(drift)(x))
    for x in (BAD[-1:], BAD):
        with fails():
            model(x)


@pytest.mark.slow
@pytest.mark.parametrize("xla", [True, False])
def test_a_server_warms_up_and_refuses(report, xla):
    requests = [*warmup(report.path), (report.path, "serving_default", {"x": BAD})]
    *answers, refusal = cpp_loader.run_all(requests, xla=xla)
    assert answers and all(isinstance(answer, dict) for answer in answers)
    assert "too small" in str(refusal)


def test_a_model_loaded_into_jax_keeps_its_check(report):
    model = jax.jit(jax2tf.load(report.path))
    assert_same(model(GOOD), jax.jit(drift)(GOOD))
    with pytest.raises(Exception, match="too small"):
        jax.block_until_ready(model(BAD))


def test_a_small_linear_solve_gets_an_xla_form():
    solve = lambda a: jnp.linalg.solve(a, a)
    jaxpr = jax.make_jaxpr(solve)(np.ones((32, 8, 8), np.float32))
    assert Program(jaxpr, profiles.EXECUTOR).for_xla.pays({})


def test_a_failing_request_does_not_fail_its_batch(report):
    batching = Batching(max_batch_size=len(GOOD) + len(BAD), batch_timeout_micros=1_000_000)
    engine = SessionEngine(report.path, batching=batching)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        good, bad = (pool.submit(engine, "serving_default", {"x": x}) for x in (GOOD, BAD))
    engine.close()
    assert_same(good.result(), jax.jit(drift)(GOOD))
    with pytest.raises(EngineError, match="too small"):
        bad.result()


@pytest.mark.parametrize("backend", ["tf", "xla"])
def test_a_failure_changes_no_state(tmp_path, backend):
    total = jax.new_ref(jnp.zeros(4))

    def add(x):
        total[...] += x.sum(0)
        checkify.check((x > 5).all(), "too small")
        return total[...]

    model = reloaded(tmp_path, add, [ROWS], examples=[GOOD], backend=backend)
    with fails():
        model(BAD)
    assert_same(model(GOOD), GOOD.sum(0))


def test_buckets_pad_with_rows_that_pass(tmp_path):
    report = jax2tf.save(tmp_path, large, [ROWS], backend="xla", batch_buckets=[8])
    assert_same(tf.saved_model.load(tmp_path)(GOOD), GOOD)
    assert "--enable_batching=true" not in report.serving_flags


def test_examples_that_fail_are_explained(tmp_path, caplog):
    odd = lambda x: eqx.error_if(x, x != 7.5, "not 7.5")
    with pytest.raises(jax2tf.VerificationError, match=r"made-up.*checks.py:\d+.*not 7.5\nPass"):
        jax2tf.save(tmp_path, odd, [ROWS])
    with pytest.raises(jax2tf.VerificationError, match=r"examples\[1\].*too small"):
        jax2tf.save(tmp_path, large, [ROWS], examples=[GOOD, BAD])
    report = jax2tf.save(tmp_path, odd, [ROWS], examples=[np.full((1, 4), 7.5)])
    assert "no warm-up requests" in report.warnings[0] and "Traceback" not in caplog.text


def checked(condition):
    return lambda x: checkify.check(condition(x), "no") or x


@pytest.mark.parametrize(
    ("fn", "keeps_rows_apart"),
    [
        (large, True),
        (jax.vmap(large), True),
        (lambda x: lax.map(large, x), True),
        (checked(lambda x: (x > 0).all() & ~jnp.isnan(x).any()), True),
        (checked(lambda x: (x > 0).any()), False),
        (checked(lambda x: (x > 0).all() | (x < 0).all()), False),
        (checked(lambda x: x.sum() < 9), False),
        (checked(lambda x: jnp.asarray(x.shape[0]) < 9), False),
        (lambda x: eqx.error_if(x, (x > 0).all(), "no"), False),
        (lambda x: eqx.error_if(x, (x > 0).any() & (x < 0).any(), "no"), False),
        (
            lambda x: lax.cond(x.sum() > 0, lambda: checkify.check(False, "no"), lambda: None) or x,
            False,
        ),
        (lambda x: x * eqx.internal.unvmap_any(x > 0), False),
        (lambda x: lax.while_loop(lambda x: eqx.internal.unvmap_any(x < 9), jnp.exp, x), False),
    ],
)
def test_a_check_must_keep_rows_apart_too(fn, keeps_rows_apart):
    assert (mixing_in_program(function(fn, ROWS)) is None) == keeps_rows_apart


def shared_loop(x):
    """As a solver does under vmap: all rows go on until the last is done. They show how long."""
    step = lambda x: x + 0.5 + 0.1 * jnp.sin(large(x))
    return lax.while_loop(lambda x: eqx.internal.unvmap_any(x.sum() < 400), step, x)


@pytest.mark.parametrize(
    ("fn", "ignores_copies"),
    [
        (jax.vmap(shared_loop), True),
        (jax.vmap(lambda x: lax.while_loop(lambda x: x[0] < 9, lambda x: large(x) + 1, x)), True),
        (lambda x: x / x.max() - x.min(0), True),
        (checked(lambda x: (x > 0).any()), True),
        (checked(lambda x: x.sum() < 9), False),
        (lambda x: x / x.sum(0).max(), False),
        (lambda x: x / x.cumsum(0).max(), False),
        (lambda x: x / (x * jnp.arange(x.shape[0])[:, None]).max(), False),
        (lambda x: x + jnp.bitwise_xor.reduce(x > 0), False),
        (lambda x: lax.while_loop(lambda x: x.mean() < 9, jnp.exp, x), False),
    ],
)
def test_rows_that_meet_in_any_or_max_ignore_copies(fn, ignores_copies):
    traced = function(fn, ROWS)
    assert mixing_in_program(traced) is not None
    assert (mixing_in_program(traced, up_to_copies=True) is None) == ignores_copies


def test_a_shared_loop_is_padded_but_never_split_or_joined(tmp_path):
    fn = jax.vmap(shared_loop)
    report = jax2tf.save(tmp_path, fn, [ROWS], examples=[GOOD])
    assert report.signatures["serving_default"].xla_form.pads and not report.warnings
    assert "--enable_batching=true" not in report.serving_flags
    model = tf.saved_model.load(tmp_path)
    for rows in (5, 1030):
        x = np.linspace(90, 6, 4 * rows, dtype=np.float32).reshape(rows, 4)
        assert_same(model(x), jax.jit(fn)(x), 1e-4)
    with fails():
        model(BAD)


def printing(x):
    jax.debug.print("{}", x, ordered=True)
    return jnp.tanh(x)


FORMATS = {"save_tflite": "ai_edge_litert", "save_iree": "iree.compiler", "save_onnx": "tf2onnx"}


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_a_print_is_left_out(tmp_path, backend):
    report = jax2tf.save(tmp_path, printing, [ROWS], backend=backend)
    assert "debugging call at test_checks.py" in report.warnings[0]
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_file_leaves_out_prints_and_refuses_checks(tmp_path, name):
    pytest.importorskip(FORMATS[name])
    save = getattr(jax2tf, name)
    assert "debugging call" in save(tmp_path / "file", printing, [ROWS]).warnings[0]
    with pytest.raises(jax2tf.ConversionError, match=r"check at .*test_checks.py:\d+ raises"):
        save(tmp_path / "file", large, [ROWS])
