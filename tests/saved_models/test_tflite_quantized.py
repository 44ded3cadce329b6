import itertools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from jax import lax

import jax2tf
from tests.support.arrays import normal
from tests.support.lite import batch, runner, signatures


def mlp(params, x):
    for weight, bias in params[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ params[-1][0] + params[-1][1]


def mlp_params(*widths):
    return [(normal(a, b) / a**0.5, normal(b) / 10) for a, b in itertools.pairwise(widths)]


def slowly(value):
    return pytest.param(value, marks=pytest.mark.slow)


def mean_error(got, want):
    return np.abs(got - want).mean() / np.abs(want).mean()


def quantized(tmp_path, fn, x, quantize="int8", params=None, **options):
    inputs = [batch(*x.shape[1:], dtype=x.dtype)]
    path = tmp_path / "m.tflite"
    return jax2tf.save_tflite(path, fn, inputs, params, quantize, [(x,)], **options)


def answer(report, x):
    run = runner(report.path)
    (name,) = run.get_input_details()
    (result,) = run(**{name: x}).values()
    return result


def tensor_types(report):
    return {entry["dtype"] for entry in Interpreter(str(report.path)).get_tensor_details()}


def conv(x, kernel, stride=1, groups=1):
    layout = ("NHWC", "HWIO", "NHWC")
    kernel = kernel / np.prod(kernel.shape[:-1]) ** 0.5
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), "SAME", dimension_numbers=layout, feature_group_count=groups
    )


@pytest.mark.parametrize(
    ("quantize", "share", "limit"),
    [("float16", 0.55, 3e-3), ("dynamic", 0.35, 0.1), ("int8", 0.35, 0.2), ("int16x8", 0.36, 0.05)],
)
def test_quantization_shrinks_the_file_and_reports_its_error(tmp_path, quantize, share, limit):
    params, examples = mlp_params(128, 128, 64), [normal(16, 128), normal(3, 128)]
    report = jax2tf.save_tflite(
        tmp_path / "m.tflite", mlp, [batch(128)], params, quantize, examples
    )
    assert report.size < share * sum(array.nbytes for array in jax.tree.leaves(params))
    assert ("QUANTIZE" in report.ops) == quantize.startswith("int")
    assert (np.int16 in tensor_types(report)) == (quantize == "int16x8")
    got = np.concatenate([answer(report, x) for x in examples])
    want = np.asarray(mlp(params, np.concatenate(examples)))
    assert report.largest_error == pytest.approx(abs(got - want).max(), rel=1e-2)
    assert 1e-5 < report.largest_error < limit
    assert report.relative_error == pytest.approx(mean_error(got, want), rel=1e-2)
    assert report.changed_labels == np.mean(got.argmax(1) != want.argmax(1))


def test_flax_attention_keeps_its_causal_mask(tmp_path):
    net, x = nn.MultiHeadDotProductAttention(2), normal(8, 6, 64)
    params = net.init(jax.random.key(0), x)
    fn = lambda params, x: net.apply(params, x, mask=nn.make_causal_mask(x[..., 0]))
    report = quantized(tmp_path, fn, x, params=params)
    assert "QUANTIZE" in report.ops
    assert mean_error(answer(report, x), fn(params, x)) < 0.03
    assert any(re.search("query|key|value|out", worst.layer) for worst in report.worst_layers)


@pytest.mark.parametrize("quantize", ["int8", slowly("float16"), slowly("int16x8")])
def test_masks_stay_out_of_the_ranges(tmp_path, quantize):
    allowed = np.tril(np.ones((32, 32), bool))
    weight, x = normal(32, 32) / 6, normal(4, 32, 32)
    slopes = normal(32, 32).T.copy()

    def attend(x):
        scores = x @ weight
        fills = [np.finfo(np.float32).min, -np.inf, -1e4, -100]
        masked = [jnp.where(allowed, scores, fill) for fill in fills]
        masked += [scores + np.where(allowed, slopes, fill) for fill in (-1e9, -np.inf)]
        masked += [scores + (x > 1) * -1e9, jnp.minimum(scores, np.where(allowed, 1e9, -1e9))]
        # These two become the bias of their layers.
        masked += [x @ weight[::-1] + np.where(allowed[9], 0, -1e9)]
        masked += [x @ weight[:, ::-1] + np.where(allowed[9], 0, -1e4)]
        return jnp.stack([jax.nn.softmax(scores) @ weight.T for scores in masked])

    report = quantized(tmp_path, attend, x, quantize)
    assert not report.warnings
    for got, want in zip(answer(report, x), attend(x), strict=True):
        assert mean_error(got, want) < 0.04


@pytest.mark.parametrize("quantize", ["int8", "int16x8", slowly("dynamic")])
def test_a_convnet_with_padded_pools(tmp_path, quantize):
    def net(x):
        x = nn.max_pool(conv(x, normal(3, 3, 3, 16)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        x = jax.nn.relu(x + conv(x, normal(3, 3, 16, 16)))
        x = jnp.concatenate([conv(x, normal(3, 3, 1, 16), groups=16), x], -1)
        x = conv(nn.avg_pool(x, (2, 2), (2, 2)), normal(3, 3, 16, 32), groups=2)
        x = lax.conv_transpose(x, normal(2, 2, 32, 16) / 6, (2, 2), "SAME")
        x = conv(x, normal(3, 3, 16, 8), 2)
        return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))

    x = normal(4, 16, 16, 3)
    report = quantized(tmp_path, net, x, quantize)
    assert ("QUANTIZE" in report.ops) == (quantize != "dynamic")
    for rows in (x, normal(3, 16, 16, 3)):
        assert mean_error(answer(report, rows), net(rows)) < 0.04


@pytest.mark.parametrize("quantize", ["int8", slowly("float16"), slowly("dynamic")])
def test_layers_in_loops_and_branches(tmp_path, quantize):
    params = {"stack": normal(3, 96, 96) / 10, "step": normal(96, 96) / 10, "rare": normal(96, 96)}

    def net(params, x):
        x = lax.scan(lambda x, weight: (jnp.tanh(x @ weight), None), x, params["stack"])[0]
        # Only the first step sees large values, and no example takes the rare branch.
        x = lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ params["step"]), 3 * x)
        return lax.cond(x.shape[0] + jnp.int32(0) == 5, lambda: x @ params["rare"], lambda: x)

    report = quantized(tmp_path, net, normal(16, 96), quantize, params)
    weights = sum(array.nbytes for array in params.values())
    assert report.size < (0.6 if quantize == "float16" else 0.4) * weights
    for rows in (normal(1, 96), normal(5, 96)):
        assert mean_error(answer(report, rows), net(params, rows)) < 0.05


def test_the_layer_that_loses_the_accuracy_is_named_and_kept_wider(tmp_path):
    params = dict(zip(("first", "second"), (normal(32, 32) / 6, normal(32, 512) / 6)))
    params["first"][0] = 1000  # which the input never uses, but the scales must cover

    def net(params, x):
        return jnp.tanh(x @ params["first"]) @ params["second"]

    x = normal(16, 32) * (np.arange(32) > 0)
    report = quantized(tmp_path, net, x, params=params)
    assert mean_error(answer(report, x), net(params, x)) < 0.02
    worst = report.worst_layers[0]
    assert worst.error > 0.5 and worst.stored == "kept in float16"
    assert "first" in worst.layer and f"{__file__}:" in worst.layer
    assert str(worst) in str(report)


def test_signatures_share_their_integers(tmp_path):
    weight, x = normal(128, 128) / 11, normal(16, 128)
    functions = {
        "small": lambda w, x: jnp.tanh(x @ w),
        "large": lambda w, x: (100 * jnp.sin(x)) @ w,
    }
    model = {k: jax2tf.Signature(fn, [batch(128)], examples=[x]) for k, fn in functions.items()}
    report = jax2tf.save_tflite(tmp_path / "m.tflite", model, params=weight, quantize="int8")
    assert report.size < 0.5 * weight.nbytes
    for name, run in signatures(report.path).items():
        assert mean_error(run(x=x)["output_0"], functions[name](weight, x)) < 0.03


def test_a_feature_far_above_the_rest_keeps_its_layer_in_floats(tmp_path):
    weight, x = normal(64, 64) / 8, normal(16, 64) + np.float32([1e3, *[0] * 63])
    weight[0] = 0
    report = quantized(tmp_path, lambda x: x @ weight, x)
    assert report.worst_layers[0].stored == "int8 weights only"
    assert mean_error(answer(report, x), x @ weight) < 0.02


def test_a_ruinous_quantization_keeps_the_old_file_unless_the_tolerance_allows_it(tmp_path):
    path = tmp_path / "m.tflite"
    path.write_bytes(b"old")
    weight, x = normal(64, 64), normal(8, 64)
    fn = lambda x: jnp.sin(10 * (x @ weight))
    message = r'(?s)"int8" ruins.*off by \d+%.*quantize="float16".*lose most.*_quantized.py:\d+'
    with pytest.raises(jax2tf.VerificationError, match=message):
        quantized(tmp_path, fn, x)
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]
    assert quantized(tmp_path, fn, x, tolerance=2).relative_error > 0.1


def test_changed_labels_are_refused_unless_the_tolerance_allows_them(tmp_path):
    weight, x = normal(64, 1) + normal(64, 32) / 40, normal(200, 64)
    fn = lambda x: {"label": (x @ weight).argmax(1)}
    with pytest.raises(jax2tf.VerificationError, match=r"'label'.* \d+% of its values changed"):
        quantized(tmp_path, fn, x)
    report = quantized(tmp_path, fn, x, tolerance={"label": 0.6})
    changed = np.mean(answer(report, x) != np.asarray(fn(x)["label"]))
    assert changed > 0.05 and report.changed_labels == pytest.approx(changed, abs=0.01)
    assert f"{report.changed_labels:.2%} changed" in str(report)


def test_integer_dense_layers_take_an_empty_batch(tmp_path):
    fn = lambda x: mlp(mlp_params(64, 32, 48), x)
    x, path = normal(8, 64), tmp_path / "m.tflite"
    report = jax2tf.save_tflite(path, fn, [batch(64)], None, "int8", [x, x[:0]])
    assert "QUANTIZE" in report.ops
    assert answer(report, x[:0]).shape == (0, 48)
    assert mean_error(answer(report, x), fn(x)) < 0.02


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_convolution_refuses_an_empty_batch_and_answers_the_next(tmp_path, quantize):
    fn = lambda x: conv(jax.nn.relu(conv(2 * x, normal(3, 3, 8, 16))), normal(3, 3, 16, 16))
    x = normal(4, 8, 8, 8)
    run = runner(quantized(tmp_path, fn, x, quantize).path)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="RANGE"):
            run(x=x[:0])
        assert mean_error(run(x=x)["output_0"], fn(x)) < 0.04
    with pytest.raises(jax2tf.ConversionError, match=r"'x' has shape \(0, 8, 8, 8\).*convolve"):
        quantized(tmp_path, fn, x[:0], quantize)


def test_a_mild_mask_on_the_returned_scores_stays_out_of_their_range(tmp_path):
    weight, x, is_kept = normal(64, 64) / 8, normal(16, 64), np.arange(64) < 20
    fn = lambda x: x @ weight + np.where(is_kept, 0, -1e3)
    got = answer(quantized(tmp_path, fn, x), x)
    assert mean_error(got[:, is_kept], fn(x)[:, is_kept]) < 0.02


def test_signatures_share_the_scales_of_a_table(tmp_path):
    table, x = normal(4096, 16), normal(4, 16)
    model = {name: lambda table, x: x @ table.T for name in "abcd"}
    report = jax2tf.save_tflite(tmp_path / "m", model, [batch(16)], table, "dynamic")
    assert report.size < 1.15 * len(table) * (16 + 4 + 8)  # integers, a scale and a zero point
    for run in signatures(report.path).values():
        assert mean_error(run(x=x)["output_0"], x @ table.T) < 0.02


def test_the_report_says_if_nothing_was_quantized(tmp_path):
    report = quantized(tmp_path, jnp.tanh, normal(2, 4))
    assert "changed nothing" in report.warnings[0]


def test_bad_arguments(tmp_path):
    save = lambda path, **options: jax2tf.save_tflite(path, jnp.sin, [batch()], **options)
    with pytest.raises(ValueError, match="quantize must be"):
        save(tmp_path / "m.tflite", quantize="int4")
    for quantize in ("int8", "int16x8"):
        with pytest.raises(ValueError, match="takes its ranges from examples"):
            save(tmp_path / "m.tflite", quantize=quantize)
