"""The commands that read a model."""

import json
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import jax2tf


def test_inspect_prints_for_people_and_for_scripts(cli, saved):
    code, out, _ = cli("inspect", f"{saved}/")
    assert code == 0
    assert all(text in out for text in ["x: float32[None, 4]", "--xla_cpu_compilation", "curl"])
    report = json.loads(cli("inspect", saved, "--json").out)
    assert (report["backend"], report["min_tf_version"]) == ("xla", "2.22")
    outputs = report["signatures"]["serving_default"]["outputs"]
    assert outputs == {"y": {"dtype": "float32", "shape": [None, 8]}}


def test_inspect_prints_a_request(cli, saved):
    body = json.loads(cli("inspect", saved, "--request").out)
    assert np.shape(body["inputs"]["x"]) == (1, 4)
    jax2tf.save("half", lambda x: 2 * x, [tf.TensorSpec([None], tf.float16)])
    code, _, err = cli("inspect", "half", "--request")
    assert code == 1
    assert "Use gRPC" in err


def test_verify_exits_with_3_for_wrong_values(cli, saved):
    assert cli("verify", saved).code == 0
    model = tf.saved_model.load(str(shutil.copytree(saved, "copy")))
    model.variables[0].assign(-model.variables[0])
    tf.saved_model.save(model, "copy", dict(model.signatures))
    code, _, err = cli("verify", "copy")
    assert code == 3
    assert "output 'y'" in err


def test_retarget_writes_a_copy_for_an_older_tensorflow(cli, saved):
    assert cli("retarget", saved, "for 2.15", "--min_tf_version=2.15").code == 0
    assert json.loads(cli("inspect", "for 2.15", "--json").out)["min_tf_version"] == "2.15"
    assert cli("verify", "for 2.15").code == 0


def test_bench_times_each_batch_size(cli, saved):
    flags = ["--batch_size=1", "--batch_size=7", "--seconds=0", "--json"]
    timings = json.loads(cli("bench", saved, *flags).out)
    assert [timing["shapes"] for timing in timings] == [{"x": [1, 4]}, {"x": [7, 4]}]
    assert all(0 < timing["p50_ms"] <= timing["p99_ms"] for timing in timings)
    code, _, err = cli("bench", saved, "--signature=other")
    assert code == 1
    assert "['serving_default']" in err


def test_bench_makes_up_inputs_for_a_model_from_elsewhere(cli):
    length = tf.function(tf.strings.length).get_concrete_function(
        tf.TensorSpec([2], tf.string, "s")
    )
    tf.saved_model.save(tf.Module(), "m", length)
    assert cli("bench", "m", "--seconds=0").out.startswith("serving_default(s=[2]): ")
    assert "no batch size to set" in cli("bench", "m", "--batch_size=3").err


def test_bench_leaves_out_the_twin_of_a_stateful_signature(cli):
    calls = tf.Variable(0.0)
    count = lambda y: y + calls.assign_add(1.0)
    jax2tf.save("m", lambda x: 2 * x, [tf.TensorSpec([None])], postprocess=count)
    timings = json.loads(cli("bench", "m", "--seconds=0", "--json").out)
    assert [timing["signature"] for timing in timings] == ["serving_default"]


def rewrite(pattern, change):
    def damage(version):
        (path,) = version.glob(pattern)
        path.write_bytes(change(path.read_bytes()))

    return damage


def halve(data):
    return data[: len(data) // 2]


def newer(data):
    return json.dumps(json.loads(data) | {"format_version": 99}).encode()


def flip_a_weight(data):
    assert np.float32(0.5).tobytes() in data
    return data.replace(np.float32(0.5).tobytes(), np.float32(0.25).tobytes(), 1)


def replace_with(make):
    return lambda version: (shutil.rmtree(version), make(version))


DAMAGES = {
    "cut graph": (rewrite("saved_model.pb", halve), "saved_model.pb' is truncated or corrupt"),
    "no graph": (lambda v: (v / "saved_model.pb").unlink(), "saved_model.pb is missing"),
    "cut index": (rewrite("variables/*.index", halve), "variables' are truncated or corrupt"),
    "cut weights": (rewrite("variables/*.data-*", halve), "variables' are truncated or corrupt"),
    "bad weight": (rewrite("variables/*.data-*", flip_a_weight), "are truncated or corrupt"),
    "no weights": (lambda v: shutil.rmtree(v / "variables"), "variables.index is missing"),
    "cut metadata": (rewrite("*/jax2tf.json", halve), "jax2tf.json' is truncated or corrupt"),
    "newer metadata": (rewrite("*/jax2tf.json", newer), "format version 99"),
    "empty": (replace_with(Path.mkdir), "is not a SavedModel"),
    "file": (replace_with(Path.touch), "is a file"),
    "base path": (replace_with(lambda v: (v / "7").mkdir(parents=True)), "is a base path"),
}


@pytest.mark.parametrize("command", ["inspect", "verify", "retarget", "bench", "serve"])
@pytest.mark.parametrize("name", DAMAGES)
def test_every_command_names_what_is_wrong_with_a_folder(cli, saved, command, name):
    damage, cause = DAMAGES[name]
    damage(shutil.copytree(saved, Path("base/1")))
    # With its port taken, a server that accepts the folder fails too, where it would run for ever.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = {
            "retarget": ["base/1", "copy"],
            "serve": ["--model_base_path=base", f"--port={taken.getsockname()[1]}"],
        }
        code, out, err = cli(command, *arguments.get(command, ["base/1"]))
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert cause in err
