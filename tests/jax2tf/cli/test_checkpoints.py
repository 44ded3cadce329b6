"""`export` reads weights and examples as users save them, and writes the format of its suffix."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import save_file

import jax2tf
from jax2tf._cli.errors import UsageError
from jax2tf._cli.stored import examples, params
from jax2tf.saved_models.runtime.litert import LiteRtEngine
from jax2tf.saved_models.runtime.onnx import OnnxEngine
from tests.support.saving import floats

W, B, X = floats(4, 2), floats(2, seed=1), floats(3, 4, seed=2)
TREE, FLAT = {"dense": {"w": W, "b": B}}, {"dense/w": W, "dense/b": B}
INPUT = "--input=float32[None,4]"
NET = """\
import functools
import jax
import numpy as np
import tensorflow as tf
import jax2tf

def apply(p, x):
    return {"y": x @ p["dense"]["w"] + p["dense"]["b"]}

def load(name="w.npz"):
    return {"dense": {key.removeprefix("dense/"): x for key, x in np.load(name).items()}}

cached, bound = functools.cache(load), functools.partial(load, "w.npz")
module = jax.tree_util.Partial(np.negative, np.ones(2))
forgetful = lambda: None
specs = [tf.TensorSpec([None, 4])]
both = {"a": jax2tf.Signature(apply, specs), "b": jax2tf.Signature(lambda p, z: {"y": -z}, specs)}
"""


@pytest.fixture
def export(cli):
    Path("net.py").write_text(NET)
    np.savez("w.npz", **FLAT)
    return lambda *arguments: cli("export", *arguments)


def read(text, separator="/", key=None):
    return params.load(str(text), separator, key).tree


def assert_equal(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_the_command_line_reads_a_checkpoint_and_examples(export):
    save_file(FLAT, "w.safetensors")
    np.savez_compressed("x.npz", x=X.astype(np.float64), labels=np.arange(3))
    flags = ["--params=w.safetensors", "--examples=x.npz", "--store_examples", INPUT]
    assert export("net.py:apply", "m", *flags).code == 0
    np.testing.assert_allclose(tf.saved_model.load("m")(X)["y"], X @ W + B, atol=1e-6)
    stored = jax2tf.saved_models.store.records.read_cases(Path("m"))
    np.testing.assert_array_equal(stored[0].inputs["x"], X, strict=True)


def test_files_as_users_save_them(export, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("run 1: é").mkdir()
    half = {"a.b": W.astype(jnp.bfloat16), "a.0": np.array(3)}
    save_file(half, "run 1: é/W.SafeTensors")
    assert_equal(read("~/run 1: é/W.SafeTensors"), half)
    assert_equal(read("run 1: é/W.SafeTensors", "."), {"a": {"b": half["a.b"], "0": np.array(3)}})
    assert_equal(read("w.npz", ""), FLAT)
    assert_equal(read("w.npz", key="dense/w"), W)
    np.savez_compressed("net:w.npz", *(W.astype(">f8") + i for i in range(12)))
    assert_equal(read("net:w.npz"), [W.astype(np.float64) + i for i in range(12)])


def test_a_function_is_called_and_a_callable_pytree_is_not(export):
    for loader in ("load", "cached", "bound"):
        assert_equal(read(f"net.py:{loader}"), TREE)
    assert read("net:module") is sys.modules["net"].module


def test_orbax_folders(export):
    import orbax.checkpoint as ocp

    state = {"params": jax.tree.map(jnp.asarray, TREE), "mean": [jnp.ones(2, jnp.bfloat16)]}
    with ocp.CheckpointManager(Path("my run").absolute()) as manager:
        for step in (9, 10):
            manager.save(step, args=ocp.args.StandardSave(state | {"step": step}))
    shutil.copytree("my run/9", "my run/11.orbax-checkpoint-tmp")
    for path, step in {"my run/": 10, "my run/9": 9, "my run/9/default": 9}.items():
        assert_equal(read(path), state | {"step": step})
    assert_equal(read("my run", key="params"), TREE)
    shutil.copytree("my run/9/default", "my run/10/other")
    assert read("my run", key="other/step") == 9
    with pytest.raises(jax2tf.ModelError, match="never finished"):
        read("my run/11.orbax-checkpoint-tmp")
    for file in Path("my run/9").rglob("d/*"):
        file.write_bytes(file.read_bytes()[:10])
    with pytest.raises(jax2tf.ModelError, match="cut short"):
        read("my run/9")


@pytest.mark.slow
def test_a_checkpoint_from_other_devices(export):
    script = """if True:
        import os, jax, numpy as np, orbax.checkpoint as ocp
        mesh = jax.sharding.Mesh(np.array(jax.devices()[12:]), ("d",))
        w = jax.device_put(np.load("w.npz")["dense/w"], jax.NamedSharding(mesh, jax.P("d")))
        tree = {"dense": {"w": w, "b": np.load("w.npz")["dense/b"]}}
        ocp.PyTreeCheckpointer().save(os.path.abspath("sharded"), tree)
    """
    env = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=16"}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)
    assert export("net.py:apply", "m", "--params=sharded", INPUT).code == 0
    np.testing.assert_allclose(tf.saved_model.load("m")(X)["y"], X @ W + B, atol=1e-6)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("m --params=absent.npz", 2, "absent.npz is no file or folder"),
        ("m --params=runs/10:30", 2, "is no file or folder"),
        ("m --params=net.py", 2, "name a function that loads it"),
        ("m --params=net.py:forgetful", 2, "returned None"),
        ("m --params=net.py:apply", 1, "takes arguments, so it was not called"),
        ("m --params=objects.npz", 1, "'dense' in objects.npz holds Python objects"),
        ("m --params=half.npz", 1, "raw bytes"),
        ("m --params=short.npz", 1, "cut short"),
        ("m --params=short.safetensors", 1, "cut short"),
        ("m --params=lfs.safetensors", 1, "git lfs pull"),
        ("m --params=.", 1, "no Orbax checkpoint of a pytree. Name one"),
        ("m --params=clash.npz", 2, "both 'a' and 'a/b'"),
        ("m --params=dots.npz", 1, "keys 'dense.w'. --params_separator, now '/'"),
        ("m --params=w.npz --params_key=state", 2, "no 'state' in a dict with the keys 'dense'"),
        ("m --params_key=state", 2, "needs --params"),
        ("m --params=w.npz --examples=w.npz", 2, "but the inputs are ['x']"),
        ("m --params=w.npz --examples=objects.npz", 1, "holds Python objects"),
        ("m --params=w.npz --examples=dots.npz", 1, "has shape (4, 2)"),
        ("m --quantize=dynamic", 2, "--quantize is for a .tflite file, but m is a SavedModel."),
        ("m.onnx --quantize=int8", 2, "but m.onnx is a .onnx file."),
        ("m.TFLite --version=1", 2, "--version is for a SavedModel"),
        ("m.vmfb --preprocess=net:load", 2, "--preprocess is for a SavedModel"),
        ("m.tflite --quantize=int16x8", 2, "takes its ranges from --examples"),
    ],
)
def test_a_failure_names_its_cause_and_writes_nothing(export, arguments, code, cause):
    np.savez("objects.npz", dense={"w": Trap()})
    np.savez("half.npz", w=W.astype(jnp.bfloat16))
    np.savez("clash.npz", **{"a/b": W, "a": W})
    np.savez("dots.npz", **{"dense.w": W})
    save_file(FLAT, "w.safetensors")
    for suffix in ("npz", "safetensors"):
        Path(f"short.{suffix}").write_bytes(Path(f"w.{suffix}").read_bytes()[:-9])
    Path("lfs.safetensors").write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    before = set(os.listdir())
    result = export("net.py:apply", *arguments.split(), INPUT)
    assert (result.code, result.out) == (code, "")
    assert cause in result.err and len(result.err.splitlines()) <= 2
    assert set(os.listdir()) - before <= {"__pycache__"}


@pytest.mark.parametrize(
    ("shape", "saved", "want"),
    [
        ([None, 4], X, [X]),
        ([1, 4], X, [X[:1], X[1:2], X[2:]]),
        ([None, 4], np.stack([X, -X]), [X, -X]),
        ([], B, [B[0], B[1]]),
    ],
)
def test_the_requests_in_a_file(tmp_path, shape, saved, want):
    file, inputs = tmp_path / "x.npz", {"inputs": [tf.TensorSpec(shape)] * 2}
    for args, named in [((saved, 2 * saved), {}), ((), {"b": 2 * saved, "a": saved})]:
        np.savez(file, *args, **named)
        _, got = examples.with_examples(file, lambda a, b: a - b, inputs)
        assert_equal(got, [(x, 2 * x) for x in want])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "flags", "engine", "error"),
    [
        ("m.TFLITE", [INPUT], LiteRtEngine, 1e-6),
        ("m.tflite", [INPUT, "--quantize=int8", "--tolerance=0.1"], LiteRtEngine, 0.1),
        ("m.onnx", ["--input=float32[batch,4]"], OnnxEngine, 1e-6),
    ],
)
def test_the_suffix_chooses_the_format(export, path, flags, engine, error):
    np.savez("x.npz", X)
    code, out, _ = export("net.py:apply", path, "--params=w.npz", "--examples=x.npz", *flags)
    assert code == 0 and ("quantize" in out) == (error == 0.1)
    got = engine(Path(path).read_bytes())("serving_default", {"x": X})["y"]
    np.testing.assert_allclose(got, X @ W + B, atol=error)


@pytest.mark.slow
def test_signatures_in_one_tflite_file(export):
    np.savez("x.npz", x=X, z=X)
    flags = ["--params=w.npz", "--examples=x.npz", "--quantize=int16x8"]
    assert export("net:both", "m.tflite", *flags).code == 0
    engine = LiteRtEngine(Path("m.tflite").read_bytes())
    np.testing.assert_allclose(engine("a", {"x": X})["y"], X @ W + B, atol=0.05)
    np.testing.assert_allclose(engine("b", {"z": X})["y"], -X, atol=0.05)


@pytest.mark.slow
def test_a_vmfb_file(export):
    from iree.runtime import load_vm_flatbuffer_file

    flags = ["--params=net:load", "--input=float32[3,4]", "--cpu=host"]
    assert export("net:apply", "m.vmfb", *flags).code == 0
    got = load_vm_flatbuffer_file("m.vmfb", driver="local-sync").main(X).to_host()
    np.testing.assert_allclose(got, X @ W + B, atol=1e-6)


def test_examples_are_named_after_a_pytree_or_after_preprocess(tmp_path):
    np.savez(file := tmp_path / "x.npz", row_b=B, row_a=-B, text=np.array(["1", "é"]))
    inputs = [{"a": tf.TensorSpec([2]), "b": tf.TensorSpec([2])}]
    _, got = examples.with_examples(file, lambda row: row["a"], {"inputs": inputs})
    assert_equal(got, [({"a": -B, "b": B},)])
    options = {"inputs": [tf.TensorSpec([None], tf.string)], "preprocess": lambda text: text}
    assert_equal(examples.with_examples(file, jnp.sin, options)[1], [(np.array(["1", "é"]),)])


def test_each_signature_gets_the_examples_that_name_its_inputs(export):
    np.savez("x.npz", z=X)
    source = params.loaded("net:both")
    signatures, _ = examples.with_examples(Path("x.npz"), source, {"params": TREE})
    assert signatures["a"].examples is None
    assert_equal(signatures["b"].examples, [(X,)])
    assert "holds no signatures" in export("net:both", "m.onnx").err


@pytest.mark.parametrize(("numbers", "key"), [("integers", int), ("text", str)])
def test_numbered_layers_keep_their_order(export, numbers, key):
    layers = {key(i): floats(4, 4, seed=i) / 2 for i in range(11)}
    np.savez("layers.npz", **{f"layers/{i}": w for i, w in layers.items()})
    with pytest.raises(UsageError, match="--params_numbers=integers"):
        read("layers.npz")
    assert_equal(params.load("layers.npz", "/", "layers", numbers).tree, layers)
