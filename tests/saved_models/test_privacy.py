"""The user's examples stay out of the model, which can still be verified and warmed up."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax
from jax.experimental import checkify

import jax2tf
from jax2tf.saved_models.store.records import WARMUP_FILE, example_inputs
from jax2tf.saved_models.verify.replay import verify
from tests.support import cpp_loader
from tests.support.saving import ROWS, X, assert_same

TEXT = tf.TensorSpec([None], tf.string)


def holds(folder, secret):
    return any(secret in file.read_bytes() for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("stored", [False, True])
def test_examples_are_shipped_only_on_request(tmp_path, stored):
    options = {"preprocess": lambda s: tf.strings.length(s), "examples": [(["private note"],)]}
    report = jax2tf.save(tmp_path, lambda n: n * 2, [TEXT], store_examples=stored, **options)
    assert holds(tmp_path, b"private note") == ("private note" in str(report)) == stored
    assert "is verified" in str(verify(tmp_path)) and (tmp_path / WARMUP_FILE).exists()
    assert not report.warnings


def test_neither_inputs_nor_answers_are_stored_but_their_shapes_are(tmp_path):
    examples = [X, X[:2], X[2:4]]
    jax2tf.save(tmp_path, lambda x: -x, [ROWS], examples=examples, batch_buckets=[8])
    assert not any(holds(tmp_path, row.tobytes()) for row in (*X, *-X, *0.75 * X))
    assert [r["x"].shape for r in example_inputs(tmp_path)["serving_default"]] == [(5, 4), (2, 4)]


def test_the_stored_state_owes_nothing_to_the_examples(tmp_path):
    total = jax.new_ref(jnp.zeros(4))

    def accumulate(x):
        total[...] += x.sum(0)
        return total[...]

    jax2tf.save(tmp_path, accumulate, [ROWS], examples=[X])
    assert "is verified" in str(verify(tmp_path))
    assert_same(cpp_loader.run(tmp_path, {"x": X}), X.sum(0))


@pytest.mark.parametrize("place", ["preprocess", "call_tf", "variable"])
def test_examples_are_never_written_to_a_table_or_a_string(tmp_path, place):
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)
    last = tf.Variable("")

    def remember(x):
        text = tf.strings.reduce_join(tf.as_string(x))
        last.assign(text) if place == "variable" else table.insert(text, 1.0)
        return x

    fn, before = (jax2tf.call_tf(remember), None) if place == "call_tf" else (jnp.sin, remember)
    with pytest.raises(jax2tf.ConversionError, match="changes a table or a variable of strings"):
        jax2tf.save(tmp_path / "model", fn, [X], preprocess=before, examples=[X])
    assert table.size() == 0 and last.numpy() == b""


def test_the_authors_folders_stay_out_of_the_model(tmp_path):
    signatures = {
        "in_jax": lambda x: x / x.sum(),
        "in_tf": jax2tf.Signature(jnp.sin, postprocess=lambda y: y / tf.reduce_sum(y)),
    }
    jax2tf.save(tmp_path, signatures, [ROWS])
    assert holds(tmp_path, b"at test_privacy.py:")
    assert not holds(tmp_path, bytes(Path(__file__).parent))


def test_they_stay_out_of_a_warning_that_quotes_an_error(tmp_path):
    def fn(x):
        checkify.check((x == 77).all(), "it must be 77")
        return x

    (warning,) = jax2tf.save(tmp_path, fn, [ROWS], examples=[0 * X + 77], backend="tf").warnings
    assert "the check at test_privacy.py:" in warning
    assert not holds(tmp_path, bytes(Path(__file__).parent))


def test_a_signature_that_refuses_made_up_inputs_says_what_it_lacks(tmp_path):
    parse = lambda line: tf.stack(tf.io.decode_csv(line, [tf.constant([])] * 3), 1)
    signatures = {
        "csv": jax2tf.Signature(jnp.sin, [TEXT], preprocess=parse, examples=[["1,2,31337"]]),
        "rows": jax2tf.Signature(jnp.sin, [ROWS]),
    }
    (warning,) = jax2tf.save(tmp_path, signatures).warnings
    assert "signature 'csv' has no warm-up" in warning and "store_examples=True" in warning
    assert not holds(tmp_path, b"31337") and "not compared: csv" in str(verify(tmp_path))
    jax2tf.save(tmp_path, signatures["csv"])
    with pytest.raises(jax2tf.ModelError, match="has no stored examples"):
        verify(tmp_path)


def test_made_up_inputs_on_which_a_loop_never_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("jax2tf.saved_models.verify.deadline._SECONDS", 0.1)
    fn = jax.vmap(lambda n: lax.while_loop(lambda v: v != 0, lambda v: v - 1 + 2 * (v < -5), n))
    spec = tf.TensorSpec([None])
    (warning,) = jax2tf.save(tmp_path, fn, [spec], examples=[np.float32([3, 200])]).warnings
    assert "does not end on made-up inputs" in warning
    halve = jax.vmap(lambda n: lax.while_loop(lambda v: v > 1e-30, lambda v: v / 2, n))
    assert not jax2tf.save(tmp_path, halve, [spec], examples=[np.float32([3, 200])]).warnings


def test_made_up_inputs_outside_the_functions_domain(tmp_path):
    fn = lambda x: (jnp.log(x - 50), jnp.log(x - 50).argmax(1))
    report = jax2tf.save(tmp_path, fn, [ROWS], examples=[X + 100])
    assert "cannot check output 'output_0'" in report.warnings[0]
    assert "cannot check output 'output_1'" in report.warnings[1]
    assert "no output's values could be compared" in str(verify(tmp_path))
