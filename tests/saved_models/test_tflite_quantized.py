import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax2tf
from tests.support.arrays import normal
from tests.support.lite import batch, runner


def mlp(params, x):
    for weight, bias in params[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ params[-1][0] + params[-1][1]


def mlp_params(*widths):
    return [(normal(a, b) / a**0.5, normal(b) / 10) for a, b in itertools.pairwise(widths)]


@pytest.mark.parametrize(
    ("quantize", "share", "limit"),
    [("float16", 0.55, 3e-3), ("dynamic", 0.35, 0.1), ("int8", 0.35, 0.2)],
)
def test_quantization_shrinks_the_file_and_reports_its_error(tmp_path, quantize, share, limit):
    params, examples = mlp_params(128, 128, 64), [normal(16, 128), normal(3, 128)]
    report = jax2tf.save_tflite(
        tmp_path / "m.tflite", mlp, [batch(128)], params, quantize, examples
    )
    assert report.size < share * sum(array.nbytes for array in jax.tree.leaves(params))
    assert ("QUANTIZE" in report.ops) == (quantize == "int8")
    run = runner(report.path)
    error = max(abs(run(x=x)["output_0"] - mlp(params, x)).max() for x in examples)
    assert report.largest_error == pytest.approx(float(error), rel=1e-2)
    assert 1e-5 < error < limit


def test_a_ruinous_quantization_keeps_the_old_file(tmp_path):
    path = tmp_path / "m.tflite"
    path.write_bytes(b"old")
    x = normal(4, 8) + np.float32([1e4, *[0] * 7])
    with pytest.raises(jax2tf.VerificationError, match=r'"int8" ruins.*try quantize="dynamic"'):
        jax2tf.save_tflite(path, lambda x: jnp.tanh(x[:, 1:]), [batch(8)], None, "int8", [x])
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_bad_arguments(tmp_path):
    save = lambda path, **options: jax2tf.save_tflite(path, jnp.sin, [batch()], **options)
    with pytest.raises(ValueError, match="quantize must be"):
        save(tmp_path / "m.tflite", quantize="int4")
    with pytest.raises(ValueError, match="takes its ranges from examples"):
        save(tmp_path / "m.tflite", quantize="int8")
