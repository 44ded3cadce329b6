"""What a saved graph needs. Each release here is the first whose registry has the thing."""

import jax.numpy as jnp
import pytest
import tensorflow as tf

import jax2tf
from jax2tf.saved_models.retarget import retarget
from jax2tf.saved_models.store.folder import check_folder
from jax2tf.saved_models.store.requirements import needs_xla, oldest_tensorflow
from tests.support.saving import ROWS

TEXT, IDS = tf.TensorSpec([], tf.string), tf.TensorSpec([1, 1], tf.int32)


def graph_of(path):
    return check_folder(path).meta_graphs[0].graph_def


def saved(path, fn, spec, *, served=True):
    module = tf.Module()
    module.fn = tf.function(fn, [spec], autograph=False)
    tf.saved_model.save(module, path, {"f": module.fn} if served else {})
    return graph_of(path)


def gather(policy):
    return lambda i: tf.raw_ops.GatherNd(params=[1.0], indices=i, bad_indices_policy=policy)


@pytest.mark.parametrize(
    ("fn", "spec", "expected"),
    [
        (lambda x: tf.matmul(x, x, transpose_b=True), ROWS, None),
        (lambda x: tf.raw_ops.DecodeWebP(contents=x), TEXT, ("2.20", "DecodeWebP")),
        (lambda x: tf.strings.to_number(x, tf.int64), TEXT, None),
        (lambda x: tf.strings.to_number(x, tf.uint32), TEXT, ("2.17", "StringToNumber")),
        (gather(""), IDS, None),
        (gather("IGNORE"), IDS, ("2.17", "GatherNd")),
        (lambda x: tf.cast(x, tf.dtypes.experimental.float8_e4m3fnuz), ROWS, ("2.19", "Cast")),
    ],
)
def test_ops_attributes_and_types(tmp_path, fn, spec, expected):
    assert oldest_tensorflow(saved(tmp_path, fn, spec)) == expected


def test_the_newest_demand_counts_even_where_nothing_calls_it(tmp_path):
    both = lambda x: (tf.strings.to_number(x, tf.uint32), tf.raw_ops.DecodeWebP(contents=x))
    assert oldest_tensorflow(saved(tmp_path, both, TEXT, served=False)) == ("2.20", "DecodeWebP")


def test_an_op_that_is_newer_than_the_table_needs_the_installed_release(monkeypatch):
    monkeypatch.setattr(tf.raw_ops, "DecodeSomethingNew", None, raising=False)
    graph = tf.compat.v1.GraphDef()
    graph.node.add(op="DecodeSomethingNew")
    release, op = oldest_tensorflow(graph)
    assert tf.__version__.startswith(f"{release}.") and op == "DecodeSomethingNew"


@pytest.mark.parametrize(
    ("backend", "jit_compile", "expected"),
    [("tf", False, False), ("tf", True, True), ("xla", False, True)],
)
def test_xla_in_the_model_or_in_a_stage(tmp_path, backend, jit_compile, expected):
    before = tf.function(lambda x: x * 2, jit_compile=jit_compile, autograph=False)
    report = jax2tf.save(tmp_path, jnp.sin, [ROWS], preprocess=before, backend=backend)
    assert needs_xla(graph_of(tmp_path)) is expected
    assert bool(report.serving_flags) is expected and report.backend == backend


def test_the_report_has_the_release_that_a_stage_needs(tmp_path):
    def before(x):
        decoded = lambda: tf.cast(tf.size(tf.raw_ops.DecodeWebP(contents="")), tf.float32)
        return x + tf.cond(tf.size(x) > 10**6, decoded, lambda: 0.0)

    save = lambda **options: jax2tf.save(
        tmp_path / "m", jnp.sin, ROWS, preprocess=before, **options
    )
    report = save()
    assert report.min_tf_version == "2.20" and "DecodeWebP" in report.warnings[0]
    assert "serving:2.19" not in report.commands["docker"]
    assert save(min_tf_version="2.20").min_tf_version == "2.20"
    with pytest.raises(jax2tf.ConversionError, match=r"DecodeWebP op needs TensorFlow 2\.20"):
        save(min_tf_version="2.19")
    with pytest.raises(jax2tf.ConversionError, match=r"DecodeWebP op needs TensorFlow 2\.20"):
        retarget(tmp_path / "m", tmp_path / "older")


def test_xla_that_a_server_cannot_reach(tmp_path):
    compiled = tf.function(lambda x: x * 2, jit_compile=True, autograph=False)
    assert not needs_xla(saved(tmp_path, lambda x: compiled(x), ROWS, served=False))
