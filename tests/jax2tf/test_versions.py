"""Modules are written for the TensorFlow that will read them, at export or by `retarget`."""

import os
import re
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax
from jax.experimental import jax2tf as upstream

import jax2tf
from jax2tf._xla import Target
from jax2tf.saved_models.retarget import _xla_nodes, retarget
from jax2tf.saved_models.store.folder import check_folder
from jax2tf.saved_models.store.metadata import read_metadata
from tests.jax2tf.helpers import Spec, assert_close, jax_gradient, operations, save, staged
from tests.support.arrays import normal

X, W = normal(5, 4), normal(4, 4, seed=1)
OLD_PYTHONS = [path for path in os.environ.get("JAX2TF_OLD_PYTHONS", "").split(os.pathsep) if path]


def network(x):
    """Holds ops that changed between StableHLO versions, composites and a sharding constraint."""
    mesh = jax.sharding.AbstractMesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    h = lax.with_sharding_constraint(x @ W, jax.NamedSharding(mesh, jax.P("data")))
    h = lax.scan(lambda h, w: (jnp.tan(h * w / 9) + lax.erf(h), None), h, W)[0]
    h += h[jnp.arange(h.shape[0]), h.argmax(1)][:, None]
    return lax.top_k(lax.exp(h, accuracy=lax.AccuracyMode.HIGHEST) + jnp.arccosh(2 + h * h), 2)[0]


def solver(x):
    noise = jax.random.normal(jax.random.key(0), (4,))
    return jnp.linalg.solve(W, jnp.linalg.cholesky(x.T @ x + jnp.eye(4))) + noise


def by_rank(x):
    return jnp.take_along_axis(x, jnp.argsort(x), axis=1)


def stablehlo_version(module):
    return tuple(map(int, re.search(rb"StableHLO_v(\d+)\.(\d+)", module).groups()))


def modules(path):
    """The op version, the StableHLO version and the use of Shardy of each module in a model."""
    return {
        (
            node.attr["version"].i,
            stablehlo_version(node.attr["module"].s),
            "use_shardy_partitioner" in node.attr,
        )
        for node in _xla_nodes(check_folder(path))
    }


def test_convert_writes_for_the_installed_tensorflow_and_holds_no_paths():
    from tensorflow.compiler.mlir.stablehlo import stablehlo

    (op,) = operations(jax2tf.convert(network), Spec([None, 4]), of_type="XlaCallModule")
    readable = tuple(map(int, stablehlo.get_current_version().split(".")[:2]))
    assert stablehlo_version(op.get_attr("module")) <= readable
    assert b".py" not in op.get_attr("module")


def test_save_writes_for_the_oldest_tensorflow_on_cpu_and_cuda(tmp_path):
    jax2tf.save(tmp_path, network, [Spec([None, 4])], backend="xla", min_tf_version="2.15")
    assert modules(tmp_path) == {(8, (0, 14), False)}
    for node in _xla_nodes(check_folder(tmp_path)):
        assert node.attr["platforms"].list.s == [b"CPU", b"CUDA"]


def test_an_op_that_needs_a_newer_tensorflow_is_named(tmp_path):
    message = r'TensorFlow 2\.15 cannot run .*gather.*min_tf_version="2\.18" or newer'
    with pytest.raises(jax2tf.ConversionError, match=message):
        jax2tf.save(tmp_path, by_rank, [Spec([None, 4])], backend="xla", min_tf_version="2.15")
    save(tmp_path / "new", jax2tf.convert(by_rank), Spec([None, 4]))
    with pytest.raises(jax2tf.ConversionError, match=message):
        retarget(tmp_path / "new", tmp_path / "old", min_tf_version="2.15")
    assert not (tmp_path / "old").exists()


@pytest.mark.parametrize("version", [2.2, "2", "2.14", "latest", ""])
def test_bad_versions(version):
    with pytest.raises(ValueError, match="min_tf_version must be"):
        Target(version)


def test_retarget_an_upstream_model(tmp_path):
    source, copy = tmp_path / "new model", tmp_path / "für 2.19"
    save(source, upstream.convert(network, polymorphic_shapes="b, 4"), Spec([None, 4]))
    before = (source / "saved_model.pb").read_bytes()
    result = retarget(source, f"{copy}/", min_tf_version="2.19.1")
    assert "for TensorFlow 2.19 or newer" in str(result)
    assert (source / "saved_model.pb").read_bytes() == before
    assert modules(copy) == {(9, (1, 9), False)}
    assert not (copy / "fingerprint.pb").exists()
    loaded, x = tf.saved_model.load(str(copy)), tf.Variable(X)
    with tf.GradientTape() as tape:
        y = loaded.f(x)
    assert_close((y, tape.gradient(y, x)), (jax.jit(network)(X), jax_gradient(network)(X)))


def test_a_gradient_that_needs_a_newer_tensorflow_does_not_stop_a_retarget(tmp_path):
    save(tmp_path, jax2tf.convert(lambda x: lax.top_k(x, 2)[0]), Spec([None, 4]))
    result = str(retarget(tmp_path, tmp_path, min_tf_version="2.15"))
    assert re.search(r"Only its gradient.*'(gather|scatter)' op.*2\.18", result)
    assert_close(tf.saved_model.load(str(tmp_path)).f(X), lax.top_k(X, 2)[0])


def test_retarget_in_place_verifies_and_updates_the_metadata(tmp_path):
    jax2tf.save(tmp_path, lambda x: x @ W, [Spec([None, 4])], backend="xla", min_tf_version="2.22")
    assert "stored examples" in str(result := retarget(tmp_path, tmp_path, min_tf_version="2.16"))
    assert result.examples > 0
    assert read_metadata(tmp_path).min_tf_version == "2.16"
    assert modules(tmp_path) == {(9, (0, 17), False)}


def test_retarget_names_what_is_wrong(tmp_path):
    source = tmp_path / "model"
    with pytest.raises(jax2tf.ModelError, match="does not exist"):
        retarget(source, tmp_path / "copy")
    save(source, jax2tf.convert(jnp.sin, with_gradient=False), Spec([]))
    with pytest.raises(jax2tf.ModelError, match="is inside"):
        retarget(source, source / "copy")
    model = check_folder(source)
    for node in _xla_nodes(model):
        node.attr["module"].s = node.attr["module"].s[:40]
    (source / "saved_model.pb").write_bytes(model.SerializeToString())
    with pytest.raises(jax2tf.ModelError, match=r"holds an XLA module that JAX .* cannot read"):
        retarget(source, tmp_path / "copy")


# Runs in an old TensorFlow's Python, with neither JAX nor jax2tf.
_ANSWER = """
import pathlib, sys
import numpy as np, tensorflow as tf
root = pathlib.Path(sys.argv[1])
x = tf.constant(np.load(root / "x.npy"))
answers = {}
for folder in (root / "models").iterdir():
    model = tf.saved_model.load(str(folder))
    is_trainable = folder.name.startswith("trainable")
    with tf.GradientTape() as tape:
        tape.watch([x] * is_trainable)
        (answers[folder.name],) = model.signatures["serving_default"](x).values()
    if is_trainable:
        answers["gradient of " + folder.name] = tape.gradient(answers[folder.name], x)
np.savez(root / "answers.npz", **answers)
"""


@pytest.mark.slow
@pytest.mark.skipif(not OLD_PYTHONS, reason="JAX2TF_OLD_PYTHONS names no older TensorFlow")
@pytest.mark.parametrize("python", OLD_PYTHONS, ids=lambda path: Path(path).parents[1].name)
def test_real_older_tensorflows_give_jaxs_values(python, tmp_path):
    ask = "import importlib.metadata as m; print(*{d.version for d in m.distributions() "
    ask += "if d.name.replace('_', '-') in ('tensorflow', 'tensorflow-cpu')})"
    version = subprocess.check_output([python, "-c", ask], text=True).strip()
    inputs, models, want = [Spec([None, 4])], tmp_path / "models", {}
    for backend in "tf", "xla":
        options = {"backend": backend, "min_tf_version": version}
        # Before 2.18, XLA has no gather with a symbolic batch of indices for each row.
        for fn in [network, solver] + [by_rank] * (
            backend == "tf" or Target(version).reader.release >= (2, 18)
        ):
            jax2tf.save(models / f"{fn.__name__} {backend}", fn, inputs, **options)
            want[f"{fn.__name__} {backend}"] = jax.jit(fn)(X)
        name = f"trainable {backend}"
        jax2tf.save(models / name, lambda x: jnp.tanh(x @ W), inputs, trainable=True, **options)
        want[name] = np.tanh(X @ W)
        want[f"gradient of {name}"] = (1 - want[name] ** 2) @ W.T
    for name, bridge in ("upstream", upstream), ("converted", jax2tf):
        module = tf.Module()
        module.f = staged(bridge.convert(network, polymorphic_shapes="b, 4"), *inputs)
        tf.saved_model.save(module, str(tmp_path / name))
        retarget(tmp_path / name, models / name, min_tf_version=version)
        want[name] = jax.jit(network)(X)

    np.save(tmp_path / "x.npy", X)
    run = subprocess.run([python, "-c", _ANSWER, tmp_path], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    assert_close(dict(np.load(tmp_path / "answers.npz")), want, tolerance=1e-4)
