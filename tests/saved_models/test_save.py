"""What `save` writes: names, variables, stages and back ends."""

import dataclasses
import functools
import os
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax

import jax2tf
from tests.support import cpp_loader
from tests.support.saving import (
    PARAMS,
    ROWS,
    X,
    assert_same,
    decline,
    dense,
    floats,
    names,
    nodes,
    op_types,
    reloaded,
)

TABLE = floats(50, 40)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return jax2tf.save(tmp_path_factory.mktemp("plain"), dense, [ROWS], PARAMS)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return jax2tf.save(tmp_path_factory.mktemp("xla"), dense, [ROWS], PARAMS, backend="xla")


def test_signature_and_function_give_jaxs_values(plain, compiled):
    for report in (plain, compiled):
        model = tf.saved_model.load(report.path)
        want = jax.jit(dense)(PARAMS, X)
        assert_same(model.signatures["serving_default"](x=X)["y"], want["y"])
        assert_same(model(x=X)["y"], want["y"])
        assert names(model.variables) == ["dense/bias", "dense/kernel"]
        assert not model.trainable_variables


def test_stock_server_runs_plain_ops_and_checks_shapes(plain, compiled):
    right, narrow, flat, empty, refused = cpp_loader.run_all(
        [
            *((plain.path, "serving_default", {"x": x}) for x in (X, X[:, :1], X[0], X[:0])),
            (compiled.path, "serving_default", {"x": X}),
        ]
    )
    assert_same(right, dense(PARAMS, X))
    assert re.search(r"input .{0,2}x.{0,2} has shape.*5.*1.*\(batch, 4\)", str(narrow))
    assert "has shape" in str(flat)
    assert empty["y"].shape == (0, 6)
    assert "XLA compilation disabled" in str(refused)
    assert (plain.serving_flags, compiled.needs_xla) == ([], True)
    assert_same(cpp_loader.run(compiled.path, {"x": X}, xla=True), dense(PARAMS, X))


def test_stock_server_checks_fixed_shapes_too(tmp_path):
    jax2tf.save(tmp_path, lambda x: x + X, [tf.TensorSpec([5, 4])])
    with pytest.raises(cpp_loader.LoaderError, match="has shape"):
        cpp_loader.run(tmp_path, {"x": X[:1]})


def test_no_paths_and_no_gradient_guard(plain, compiled):
    assert not op_types(plain.path) & {"PreventGradient", "IdentityN", "StopGradient"}
    for report in (plain, compiled):
        for file in filter(os.path.isfile, report.path.rglob("*")):
            for secret in (os.getcwd(), "saving.py", "site-packages", str(report.path.parent)):
                assert secret.encode() not in file.read_bytes(), (file, secret)


def test_xla_covers_cpu_and_cuda_for_the_default_tensorflow(compiled):
    forward, gradient = [node for node in nodes(compiled.path) if node.op == "XlaCallModule"]
    for call in forward, gradient:
        assert list(call.attr["platforms"].list.s) == [b"CPU", b"CUDA"]
        assert (call.attr["version"].i, compiled.min_tf_version) == (9, "2.18")


def test_an_accelerator_selects_xla(tmp_path):
    report = jax2tf.save(tmp_path, jnp.sin, [ROWS], platforms=["tpu"], min_tf_version="2.15")
    forward, gradient = [node for node in nodes(tmp_path) if node.op == "XlaCallModule"]
    for call in forward, gradient:
        assert list(call.attr["platforms"].list.s) == [b"CPU", b"TPU"]
        assert (report.backend, call.attr["version"].i) == ("xla", 8)


def test_auto_leaves_to_xla_only_what_has_no_rule(tmp_path, monkeypatch):
    decline(monkeypatch, "cumsum")
    fn = lambda x: jnp.tanh(lax.cumsum(x, 1))
    report = jax2tf.save(tmp_path, fn, [ROWS])
    assert report.backend == "auto" and "cumsum" in report.reason
    assert {"XlaCallModule", "Tanh"} <= op_types(tmp_path)
    with pytest.raises(jax2tf.ConversionError, match=r"cumsum at .*test_save.py"):
        jax2tf.save(tmp_path, fn, [ROWS], backend="tf")


def test_closed_over_arrays_become_named_variables(tmp_path):
    weights = {"out": jnp.asarray(floats(40, 30, seed=1)), "wide": floats(30, 30).astype(float)}
    steps = floats(30, 30, seed=2) / 30

    @jax.jit
    def head(h):
        return lax.scan(lambda h, _: (jnp.tanh(h @ steps), None), h @ weights["out"], length=2)[0]

    def fn(ids, scale):
        h = lax.cond(ids[0] > 0, lambda h: head(h) @ weights["wide"], head, jnp.take(TABLE, ids, 0))
        return h * scale

    fn = functools.partial(fn, scale=floats(30))
    model = reloaded(tmp_path, fn, [tf.TensorSpec([None], tf.int32)], backend="xla")
    assert names(model.variables) == ["TABLE", "head/steps", "scale", "weights/out", "weights/wide"]
    assert (tmp_path / "saved_model.pb").stat().st_size < TABLE.nbytes + 25_000
    ids = np.array([7, 49], np.int32)
    assert_same(model(ids), jax.jit(fn)(ids), 1e-4)


def test_weights_in_a_loop_condition_and_their_transpose_are_one_variable(tmp_path):
    def fn(x):
        step = jax.jit(lambda v: (v @ TABLE.T) @ TABLE / 500)
        return lax.while_loop(lambda v: abs(step(v)).max() > 1e-2, step, x)

    model = reloaded(tmp_path, fn, [tf.TensorSpec([40])], backend="xla")
    assert names(model.variables) == ["TABLE"]


def test_a_table_that_the_function_computes_is_not_trained(tmp_path):
    fn = lambda x: jnp.tile(x, 10) @ TABLE.T + np.sin(np.arange(50, dtype=np.float32))
    assert names(reloaded(tmp_path, fn, [ROWS], trainable=True).trainable_variables) == ["TABLE"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Order:
    price: jax.Array
    count: jax.Array


class Bill(NamedTuple):
    total: jax.Array
    lines: list


def test_names_come_from_specs_arguments_paths_and_fields(tmp_path):
    def bill(order, extras, tax):
        lines = [order.price * order.count, extras["tip"]]
        return Bill(sum(lines) * tax, lines)

    column = tf.TensorSpec([None])
    order = Order(column, tf.TensorSpec([None], tf.int64))
    inputs = [order, {"tip": column, "none": None}, tf.TensorSpec([], name="VAT-rate")]
    report = jax2tf.save(tmp_path, bill, inputs)
    signature = report.signatures["serving_default"]
    assert set(signature.inputs) == {"order_price", "order_count", "extras_tip", "VAT-rate"}
    assert set(signature.outputs) == {"total", "lines_0", "lines_1"}

    model, ones = tf.saved_model.load(tmp_path), np.ones(2, np.float32)
    call = lambda count: model(
        {"price": 3 * ones, "count": count}, {"tip": ones, "none": None}, 2.0
    )
    assert_same(call(np.array([1, 2])).total, np.float32([8, 14]))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"order_count.* holds an integer"):
        call(np.array([1, 2**40]))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"order_count.* has shape"):
        call(np.array([1]))


def test_stages_run_in_the_graph_with_their_tables_and_assets(tmp_path):
    words = tmp_path / "words.txt"
    words.write_text("red\ngreen\nblue\n")
    index = tf.lookup.TextFileIndex
    source = tf.lookup.TextFileInitializer(
        str(words), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    )
    table, shift, calls = tf.lookup.StaticHashTable(source, 3), tf.Variable(1.0), tf.Variable(0)
    asset = tf.saved_model.Asset(words)

    def preprocess(text):
        calls.assign_add(1)
        if tf.size(text) > 100:  # needs AutoGraph
            text = text[:100]
        return table.lookup(text), shift

    def postprocess(scores):
        labels = tf.strings.split(tf.io.read_file(asset))
        return {"label": tf.gather(labels, tf.argmax(scores, 1)), "scores": scores}

    fn = lambda ids, shift: jnp.take(TABLE[:, :3], ids, 0) + shift
    inputs = [tf.TensorSpec([None], tf.string)]
    path = tmp_path / "model"
    stages = {"preprocess": preprocess, "postprocess": postprocess}
    report = jax2tf.save(path, fn, inputs, examples=[(["blue"],)], **stages)
    words.unlink()
    assert calls.numpy() == 0
    assert report.signatures["serving_default"].stateful
    assert str(tmp_path).encode() not in (path / "saved_model.pb").read_bytes()
    answer = cpp_loader.run(path, {"text": ["blue", "pink"]})
    assert_same(answer["scores"], TABLE[2:4, :3] + 1)
    assert list(answer["label"]) == [
        [b"red", b"green", b"blue"][i] for i in TABLE[2:4, :3].argmax(1)
    ]


def test_call_tf_brings_its_variables(tmp_path):
    scale, calls = tf.Variable(2.0, name="scale"), tf.Variable(0.0, name="calls")
    counted = jax2tf.call_tf(lambda x: x * scale + calls.assign_add(1.0))
    model = reloaded(tmp_path, lambda x: jnp.sin(counted(x)), [tf.TensorSpec([3, 4])])
    assert calls.numpy() == 0 and names(model.variables) == ["calls", "scale"]
    for count in (1, 2):
        assert_same(model(X[:3]), np.sin(2 * X[:3] + count))


def test_signatures_share_one_copy_of_the_weights(tmp_path):
    params = {"table": floats(2000, 40)}
    signatures = {
        "embed": jax2tf.Signature(
            lambda params, ids: params["table"][ids], [tf.TensorSpec([None], tf.int32)]
        ),
        "score": jax2tf.Signature(
            lambda params, h: h @ (2 * params["table"]).T, [tf.TensorSpec([None, 40])]
        ),
    }
    report = jax2tf.save(tmp_path, signatures, params=params)
    assert list(report.weights) == ["table"]
    assert '"signature_name": "embed"' in report.commands["curl"]
    model = tf.saved_model.load(tmp_path)
    embedded = model.embed(np.array([5], np.int32))
    assert_same(model.score(embedded), params["table"][5:6] @ params["table"].T * 2, 1e-4)


def test_equal_names_are_numbered(tmp_path):
    fn = lambda p, x: {"a": {"b": x * p["a"]["b"]}, "a_b": x + p["a/b"]}
    params = {"a": {"b": floats(4)}, "a/b": floats(4, seed=1)}
    report = jax2tf.save(tmp_path, jax2tf.Signature(fn, [X], params), backend="xla")
    assert sorted(report.weights) == ["a/b", "a/b_1"]
    assert sorted(report.signatures["serving_default"].outputs) == ["a_b", "a_b_1"]


@pytest.mark.slow
def test_weights_of_many_types(tmp_path):
    params = {
        "half": floats(4, 8).astype(jnp.bfloat16),
        "quantized": np.arange(32, dtype=np.int8).reshape(4, 8),
        "key": jax.random.key(3),
        "rate": 0.5,
        "größe x": tf.Variable(floats(8)),
    }

    def fn(p, x):
        noise = jax.random.uniform(jax.random.fold_in(p["key"], x.argmax()), (8,))
        return (x.astype(jnp.bfloat16) @ p["half"]) * p["rate"], x @ p["quantized"] + p[
            "größe x"
        ] + noise

    model = reloaded(tmp_path, fn, [ROWS], params)
    want = jax.jit(fn)(params | {"größe x": floats(8)}, X)
    assert model(X)[0].dtype == tf.bfloat16
    assert_same(model(X)[1], want[1], 1e-4)


def test_64_bit_mode(tmp_path):
    with jax.enable_x64():
        model = reloaded(tmp_path, lambda n: n + 1, [tf.TensorSpec([], tf.int64)])
    assert model(tf.constant(2**40, tf.int64)).numpy() == 2**40 + 1


@pytest.mark.slow
def test_exported_function_without_source(tmp_path):
    def fn(params, x, *, key):
        return {"y": dense(params, x)["y"] + jax.random.normal(key, (6,))}

    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2*b, 4"), np.float32)
    key = jax.random.key(1)
    serialized = jax.export.export(jax.jit(fn))(PARAMS, x, key=key).serialize(vjp_order=1)
    exported = jax.export.deserialize(serialized)
    with pytest.raises(jax2tf.ConversionError, match="needs its Python function"):
        jax2tf.save(tmp_path, exported, params=PARAMS, backend="tf")
    with pytest.raises(jax2tf.ConversionError, match="exported for tpu alone"):
        jax2tf.save(tmp_path, jax.export.export(jax.jit(jnp.sin), platforms=["tpu"])(x))
    model = reloaded(tmp_path, exported, params=PARAMS, trainable=True)
    with tf.GradientTape() as tape:
        y = model(X[:4], key=np.asarray(jax.random.key_data(key)))["y"]
    assert_same(y, fn(PARAMS, X[:4], key=key)["y"])
    want = jax.grad(lambda params: fn(params, X[:4], key=key)["y"].sum())(PARAMS)
    assert_same(tape.gradient(y, model.weights["dense/bias"]), want["dense"]["bias"])
