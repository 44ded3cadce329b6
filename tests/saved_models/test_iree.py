import inspect
import sys

import flax.linen as nn
import iree.runtime
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax

import jax2tf
from jax2tf.saved_models.formats import iree as _iree
from tests.support.arrays import normal


def load(path):
    return iree.runtime.load_vm_flatbuffer_file(str(path), driver="local-task").main


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.max_pool(nn.gelu(nn.Conv(4, (3, 3))(images), approximate=False), (2, 2), (2, 2))
        return nn.softmax(nn.Dense(3)(x.reshape(x.shape[0], -1)))


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["generic", "host"])
def test_a_convnet_with_a_variable_batch(tmp_path, cpu):
    model, path = ConvNet(), tmp_path / "a mödel.vmfb"
    params = model.init(jax.random.key(0), normal(1, 4, 4, 2))
    report = jax2tf.save_iree(path, model, [tf.TensorSpec([None, 4, 4, 2])], params, cpu=cpu)
    assert report.largest_error < 1e-5
    assert "input   images: float32[None, 4, 4, 2]" in str(report)
    assert __file__.encode() not in path.read_bytes()
    for images in normal(2, 4, 4, 2), normal(7, 4, 4, 2):
        np.testing.assert_allclose(load(path)(images), model.apply(params, images), 1e-4)


def test_pytrees_unused_inputs_loops_and_linear_algebra(tmp_path):
    def fn(unused, system):
        matrix = system["a"] @ system["a"].T + jnp.eye(3)
        total = lax.scan(lambda total, row: (total + row, total), system["b"], matrix)[1]
        return {"factor": jnp.linalg.qr(matrix).R, "top": lax.top_k(total, 2)[1]}

    args = normal(2), {"a": normal(3, 3), "b": normal(3)}
    report = jax2tf.save_iree(tmp_path / "m.vmfb", fn, args)
    assert list(report.inputs) == ["unused", "system_a", "system_b"]
    answer = dict(zip(report.outputs, load(report.path)(*jax.tree.leaves(args))))
    for name, want in fn(*args).items():
        np.testing.assert_allclose(answer[name], want, 1e-4)


def test_64_bits_are_kept(tmp_path):
    inputs = [tf.TensorSpec([1], tf.int64), tf.TensorSpec([1], tf.float64)]
    with jax.enable_x64(True):
        report = jax2tf.save_iree(tmp_path / "m.vmfb", lambda n, x: (n + 1, x + 1), inputs)
    n, x = load(report.path)(np.array([2**40]), np.array([1e-12]))
    assert (np.asarray(n)[0], np.asarray(x)[0]) == (2**40 + 1, 1 + 1e-12)


def test_what_cannot_compile_gets_a_short_error_with_its_line(tmp_path):
    def spectrum(x):
        return abs(jnp.fft.fft(x))

    with pytest.raises(jax2tf.ConversionError, match="try fixed sizes") as raised:
        jax2tf.save_iree(tmp_path / "m.vmfb", spectrum, [tf.TensorSpec([None, 6])])
    assert f"{__file__}:{inspect.getsourcelines(spectrum)[1] + 1}" in str(raised.value)
    assert len(str(raised.value)) < 500
    assert not list(tmp_path.iterdir())


def test_a_wrong_compilation_keeps_the_old_file(tmp_path, monkeypatch):
    other = jax.export.export(jax.jit(jnp.cos))(normal(3)).mlir_module_serialized
    monkeypatch.setattr(_iree, "_export", lambda function: other)
    path = tmp_path / "m.vmfb"
    path.write_bytes(b"old")
    with pytest.raises(jax2tf.VerificationError, match="differs from JAX"):
        jax2tf.save_iree(path, jnp.sin, [tf.TensorSpec([3])])
    assert path.read_bytes() == b"old"


def test_bad_arguments(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="cpu must be"):
        jax2tf.save_iree(tmp_path / "m.vmfb", jnp.sin, [tf.TensorSpec([3])], cpu="z80")
    monkeypatch.setitem(sys.modules, "iree.compiler", None)
    with pytest.raises(ImportError, match="'iree' extra"):
        jax2tf.save_iree(tmp_path / "m.vmfb", jnp.sin, [tf.TensorSpec([3])])
