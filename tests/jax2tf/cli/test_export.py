import json
import random
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

from jax2tf._cli import input_specs
from jax2tf._cli.errors import UsageError
from tests.support.serving import mutate

MODEL = """\
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

import jax2tf

params = {"w": np.arange(8, dtype=np.float32).reshape(4, 2)}
specs = {"a": tf.TensorSpec([None]), "b": tf.TensorSpec([None])}
examples = [(np.array(["1", "2.5"]),)]

def apply(params, x):
    return {"y": x @ params["w"]}

def add(a, b):
    return a + b

class maths:
    total = lambda both: both["a"] + both["b"]
    double = lambda x: 2 * x

def broken(x):
    return x.no_such_method()

def to_text(y):
    return {"text": tf.strings.as_string(y, precision=1)}

def to_numbers(text):
    return tf.strings.to_number(text)

signatures = {"double": jax2tf.Signature(maths.double, [tf.TensorSpec([2])])}
"""
BROKEN_LINE = MODEL.splitlines().index("    return x.no_such_method()") + 1
X = "--input=float32[None,4]"


@pytest.fixture
def export(cli):
    Path("my_model.py").write_text(MODEL)
    return lambda *arguments: cli("export", *arguments)


def answer(path, signature="serving_default", **inputs):
    model = tf.saved_model.load(str(path))
    outputs = model.signatures[signature](**{k: tf.constant(v) for k, v in inputs.items()})
    return {name: tensor.numpy().tolist() for name, tensor in outputs.items()}


def test_versions_from_a_module_and_from_a_file_as_windows_saves_it(export, cli):
    Path("mon dossier é").mkdir()
    Path("mon dossier é/other.py").write_bytes(MODEL.replace("\n", "\r\n").encode("utf-8-sig"))
    flags = ["--input= image = float32[ batch, 4 ]", "--version=next"]
    code, out, _ = export("my_model:apply", "base é/", "--params=my_model:params", *flags)
    assert code == 0
    assert "image: float32[None, 4]" in out
    assert answer("base é/1", image=[[0.0, 1, 0, 1]]) == {"y": [[8, 10]]}

    file = "mon dossier é/other.py"
    flags += ["--backend=xla", "--batch_buckets=1, 4", "--min_tf_version=2.19", "--platforms=cpu"]
    assert export(f"{file}:apply", "base é", f"--params={file}:params", *flags).code == 0
    report = json.loads(cli("inspect", "base é/2", "--json").out)
    assert (report["backend"], report["min_tf_version"]) == ("xla", "2.19")
    assert "--enable_batching=true" in report["serving_flags"]

    code, _, err = export("my_model:apply", "base é", "--params=my_model:params", X, "--version=2")
    assert code == 1
    assert "base é" in err


def test_sizes_with_one_name_are_one_size(export):
    assert export("my_model:add", "m", "--input=float32[2,n]", "--input=float32[n]").code == 0
    assert answer("m", a=[[1.0], [2.0]], b=[10.0]) == {"output_0": [[11], [12]]}


def test_a_reference_gives_a_pytree_of_inputs(export):
    assert export("my_model:maths.total", "m", "--input=my_model:specs").code == 0
    assert answer("m", both_a=[1.0], both_b=[2.0]) == {"output_0": [3]}


def test_references_give_examples_and_processing(export):
    flags = ["--preprocess=my_model:to_numbers", "--postprocess=my_model:to_text"]
    flags += ["--examples=my_model:examples", "--input=string[batch]"]
    assert export("my_model:maths.double", "m", *flags).code == 0
    assert answer("m", text=["4"]) == {"text": [b"8.0"]}


def test_signatures_bring_their_own_inputs(export):
    assert export("my_model:signatures", "m").code == 0
    assert answer("m", "double", x=[1.0, 2.0]) == {"output_0": [2, 4]}


def test_a_serialized_export_needs_no_source(export):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), jnp.float32)
    Path("square.bin").write_bytes(jax.export.export(jax.jit(jnp.square))(x).serialize())
    assert export("square.bin", "m").code == 0
    (name,) = tf.saved_model.load("m").signatures["serving_default"].structured_input_signature[1]
    assert answer("m", **{name: [2.0, 3.0]}) == {"output_0": [4, 9]}


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["my_model:add"], 2, "one --input for each argument"),
        (["my_model.py", X], 2, "module:attribute or file.py:attribute"),
        (["my_model", X], 2, "neither a file nor a reference"),
        (["my_modle:add", X], 2, "no module 'my_modle'"),
        (["absent.py:add", X], 2, "no file absent.py"),
        (["my_model:sub", X], 2, "no attribute 'sub'"),
        (["json.py:f", X], 2, "already called 'json'"),
        (["my_model:add", "--input=float32"], 2, "should look like"),
        (["my_model:add", "--input=flaot32[1]"], 2, "'flaot32' is not a dtype"),
        (["my_model:add", "--input=float32[-2]"], 2, "the size '-2'"),
        (["my_model:add", f"--input=float32[{'1,' * 300}]"], 2, "over 500 characters"),
        (["my_model:add", X, "--version=latest"], 2, "--version has 'latest'"),
        (["my_model:add", X, "--batch_buckets=1,many"], 2, "--batch_buckets has 'many'"),
        (["my_model:add", X, "--backend=onnx"], 2, "tf|xla|auto|fastest"),
        (["my_model:add", X, "--platforms=gpu"], 2, "'cuda'"),
        (["my_model:add", X], 1, "'b'"),
        (["my_model:broken", X], 1, f"my_model.py:{BROKEN_LINE}"),
        (["needs_more:f", X], 1, "needs_more.py:1: ModuleNotFoundError: No module named 'absent'"),
        (["typo.py:f", X], 1, "(typo.py, line 1)"),
        (["notes.txt"], 1, "cannot read notes.txt as the bytes of jax.export"),
    ],
)
def test_a_failure_names_its_cause_and_writes_nothing(export, arguments, code, cause):
    files = {
        "json.py": "",
        "needs_more.py": "import absent",
        "typo.py": "def",
        "notes.txt": "hello",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    result = export(arguments[0], "m", *arguments[1:])
    assert (result.code, result.out) == (code, "")
    assert cause in result.err
    assert "Traceback" not in result.err
    assert not Path("m").exists()


@pytest.mark.parametrize(
    ("text", "spec", "shape"),
    [
        ("int64[]", tf.TensorSpec([], tf.int64), None),
        ("bool(?, -1,)", tf.TensorSpec([None, None], tf.bool), None),
        ("x =\tuint8[\r\n3 ]", tf.TensorSpec([3], tf.uint8, "x"), None),
        ("float32[None,n,None,2]", tf.TensorSpec([None] * 3 + [2]), "batch, n, size_0_2, 2"),
    ],
)
def test_ways_to_write_an_input(text, spec, shape):
    (got,), shapes = input_specs.parse([text])
    assert (got, got.name, shapes) == (spec, spec.name, [shape])


def test_fuzzed_inputs_are_read_or_refused():
    rng, accepted = random.Random(0), []
    for _ in range(3000):
        text = mutate(b"image=float32[batch, None,224,3]", rng).decode("latin-1")
        try:
            accepted += input_specs.parse([text])[0]
        except UsageError as error:
            assert len(str(error)) < 300
    assert 0 < len(accepted) < 3000
    assert all(np.dtype(spec.dtype.as_numpy_dtype) == np.float32 for spec in accepted)


def test_int8(export, cli):
    Path("wide.py").write_text(
        "import numpy as np\n"
        "w = np.random.default_rng(0).standard_normal((256, 256), np.float32)\n"
        "def apply(x): return x @ w\n"
    )
    code, out, _ = export("wide:apply", "model", "--input=float32[None,256]", "--precision=int8")
    assert code == 0
    assert "in int8" in out
    code, out, _ = cli("verify", "model")
    assert code == 0
    assert "is verified" in out
