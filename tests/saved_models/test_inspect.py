"""`inspect` and `verify`: reports, commands, damaged folders and models of earlier releases."""

import csv
import dataclasses
import json
import shutil
import subprocess
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from jax2tf.saved_models.store.inspect import inspect
from jax2tf.saved_models.store.metadata import FORMAT_VERSION, METADATA_FILE
from jax2tf.saved_models.store.records import EXAMPLES_FILE
from jax2tf.saved_models.verify.replay import verify
from tests.support.saving import PARAMS, ROWS, dense

STORED = Path(__file__).with_name("stored")
WEIGHTS = "variables/variables.data-00000-of-00001"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    base = tmp_path_factory.mktemp("report") / 'my $(models), "v2"' / "größe's"
    return jax2tf.save(base, dense, [ROWS], PARAMS, version=7, backend="xla")


@pytest.fixture
def copy(report, tmp_path):
    return shutil.copytree(report.path, tmp_path / "model")


def shell(command, *programs):
    """What `command` prints, with each of `programs` printing its arguments and its input."""
    stubs = "".join(f'{name}() {{ printf "%s\\n" "$@"; cat; }}\n' for name in programs)
    output = subprocess.check_output(["bash", "-c", stubs + command], stdin=subprocess.DEVNULL)
    return output.decode().splitlines()


def test_the_report_is_what_inspect_finds(report):
    assert str(inspect(report.path)) == str(report)
    fields = json.loads(json.dumps(report.to_json()))
    assert fields["signatures"]["serving_default"]["inputs"] == {
        "x": {"dtype": "float32", "shape": [None, 4]}
    }
    assert fields["weights"]["dense/kernel"]["shape"] == [4, 6]
    assert fields["size"] == sum(f.stat().st_size for f in report.path.rglob("*") if f.is_file())
    assert "30 values in 2 variables" in str(report) and fields["largest_error"] < 1e-5
    assert "2 stored examples" in str(verify(report.path))


def test_commands_keep_a_path_as_text(report):
    base, flag = report.path.parent, "--xla_cpu_compilation_enabled=true"
    server = shell(report.commands["tensorflow_model_server"], "tensorflow_model_server")
    assert server == [
        "--model_name=gr_e_s",
        f"--model_base_path={base}",
        "--rest_api_port=8501",
        flag,
    ]
    docker = shell(report.commands["docker"], "docker")
    (mount,) = csv.reader([docker[docker.index("--mount") + 1]])
    assert mount == ["type=bind", f"source={base}", "target=/models/gr_e_s", "readonly"]
    assert docker[-2:] == ["tensorflow/serving:2.19.1", flag]
    assert "--init" in docker
    gpu = shell(report.commands["docker_gpu"], "docker")
    assert gpu[-4:] == ["--gpus", "all", "tensorflow/serving:2.19.1-gpu", flag]
    for release, tag in [("2.15", "2.19.1"), ("2.21", "2.21.0"), ("2.22", "nightly")]:
        other = dataclasses.replace(report, min_tf_version=release, has_cuda_module=False).commands
        assert f"tensorflow/serving:{tag} " in other["docker"] and "docker_gpu" not in other
    _, body, url = shell(report.commands["curl"], "curl")
    assert np.shape(json.loads(body)["inputs"]["x"]) == (1, 4)
    assert url == "http://localhost:8501/v1/models/gr_e_s:predict"


def test_a_model_without_a_version_is_linked_as_one(copy):
    command = inspect(copy).commands["tensorflow_model_server"]
    base = shell(command, "tensorflow_model_server")[1].removeprefix("--model_base_path=")
    assert Path(base, "1").resolve() == copy.resolve()


def test_a_model_from_elsewhere(tmp_path):
    module = tf.Module()
    module.scales = [tf.Variable(2.0, name="scale"), tf.Variable(3.0, name="scale")]
    fn = tf.function(lambda image, file: image * module.scales[0], autograph=False)
    specs = tf.TensorSpec([None, 30, 20], name="image"), tf.TensorSpec([], tf.string, "file")
    tf.saved_model.save(module, tmp_path, {"scale": fn.get_concrete_function(*specs)})
    found = inspect(tmp_path)
    assert (found.backend, found.serving_flags, found.largest_error) == ("tf", [], None)
    assert found.trainable and len(found.weights) == 2 and list(found.signatures) == ["scale"]
    assert shell(found.commands["curl"], "jax2tf", "curl")[-3:] == [
        "inspect",
        str(tmp_path),
        "--request",
    ]
    body = json.loads(found.request.body())
    assert body["signature_name"] == "scale" and body["inputs"]["file"] == "1"
    assert np.shape(body["inputs"]["image"]) == (1, 30, 20)
    with pytest.raises(jax2tf.ModelError, match="has no stored examples"):
        verify(tmp_path)


def test_text_and_bytes_in_the_query(tmp_path):
    examples = [([b"\xff", "it's"],), ([b"a"] * 3,)]
    spec, fn = tf.TensorSpec([None], tf.string, "text"), lambda length: length * 2
    options = {"preprocess": tf.strings.length, "examples": examples, "store_examples": True}
    report = jax2tf.save(tmp_path, fn, spec, **options)
    body = json.loads(shell(report.commands["curl"], "curl")[1])
    assert body == {"inputs": {"text": [{"b64": "/w=="}, "it's"]}}


def test_types_that_rest_cannot_carry(tmp_path):
    report = jax2tf.save(tmp_path, lambda x: {"half": x.astype(jnp.float16)}, [ROWS])
    assert "'half' of signature 'serving_default' is float16" in str(report)
    assert "curl" not in report.commands


def truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def flip_first_byte(file):
    file.write_bytes(bytes([file.read_bytes()[0] ^ 0xFF]) + file.read_bytes()[1:])


def from_the_future(file):
    file.write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))


@pytest.mark.parametrize("read", [inspect, verify, jax2tf.load])
@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("", shutil.rmtree, "does not exist"),
        ("saved_model.pb", Path.unlink, "is not a SavedModel"),
        ("saved_model.pb", truncate, r"saved_model.pb' is truncated or corrupt"),
        ("saved_model.pb", lambda file: file.write_bytes(b""), "truncated or corrupt"),
        ("variables", shutil.rmtree, "variables/variables.index is missing"),
        (WEIGHTS, Path.unlink, r"variables.data-\* is missing"),
        (WEIGHTS, truncate, "the weights in .* are truncated or corrupt"),
        ("variables/variables.index", truncate, "the weights in .* are truncated or corrupt"),
        (METADATA_FILE, truncate, r"jax2tf.json' is truncated or corrupt"),
        (METADATA_FILE, from_the_future, "written by a newer jax2tf"),
    ],
)
def test_damage_is_named(copy, read, name, damage, message):
    damage(copy / name)
    with pytest.raises(jax2tf.ModelError, match=message):
        read(copy)


def test_damage_that_only_a_replay_finds(copy, report):
    for name, message in ((EXAMPLES_FILE, "jax2tf_examples' is"), (WEIGHTS, "the weights in")):
        flip_first_byte(copy / name)
        with pytest.raises(jax2tf.ModelError, match=f"{message}.* truncated or corrupt"):
            verify(copy)
    with pytest.raises(jax2tf.ModelError, match=r"is a base path.*7'"):
        verify(report.path.parent)
    with pytest.raises(jax2tf.ModelError, match="is a file"):
        verify(copy / "saved_model.pb")


def test_verify_notices_other_weights(copy):
    model = tf.saved_model.load(copy)
    model.weights["dense/bias"].assign_add(tf.fill([6], 0.01))
    tf.train.Checkpoint(model).write(str(copy / "variables" / "variables"))
    with pytest.raises(jax2tf.VerificationError, match=r"output 'y' .* differs from JAX"):
        verify(copy)


def test_metadata_survives_an_editor_and_new_fields(copy, report):
    fields = json.loads((copy / METADATA_FILE).read_text()) | {"added_later": 1}
    (copy / METADATA_FILE).write_text(json.dumps(fields, indent=1), "utf-8-sig", newline="\r\n")
    assert inspect(copy).reason == report.reason


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("backend", ["tf", "xla"])
def test_models_of_every_format_version_still_work(version, backend):
    """When the format changes, add its models with `python -m tests.saved_models.store`."""
    path = STORED / f"format_{version}" / backend
    assert inspect(path).backend == backend and verify(path).examples == 2
    np.testing.assert_array_equal(jax2tf.load(path)(np.ones((1, 2), np.float32)), [[4, 6]])


@pytest.mark.parametrize("version", range(3, FORMAT_VERSION + 1))
def test_stored_models_with_two_forms_still_work(version):
    path = STORED / f"format_{version}" / "auto"
    assert inspect(path).signatures["serving_default"].xla_form.shapes == [{}]
    assert not inspect(path).needs_xla and verify(path).xla_runs
    np.testing.assert_array_equal(jax2tf.load(path)(np.ones((1, 2), np.int32)), [[101, 201]])
