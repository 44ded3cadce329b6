"""Help, exit codes, and what a command prints in a process of its own."""

import os
import subprocess
import sys

import pytest

from jax2tf._cli import verify

COMMANDS = ["export", "inspect", "verify", "retarget", "bench", "serve"]


def run_python(*arguments, **options):
    environment = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, **options)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_imports_nothing_that_is_slow(command):
    done = run_python("-X", "importtime", "-m", "jax2tf", *command.split(), "--help", check=True)
    assert done.stdout.startswith(f"usage: jax2tf {command}")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "absl.flags" in imported
    assert imported.isdisjoint({"numpy", "jax", "tensorflow", "grpc", "uvicorn"})


def test_help_lists_commands_flags_and_defaults(cli):
    assert all(f"  {command} " in cli("help").out for command in COMMANDS)
    assert "  --host (default: 127.0.0.1)\n" in cli("serve", "-h").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give a command"),
        (["exprot"], "no command 'exprot'"),
        (["verify"], "expected PATH, but got nothing"),
        (["retarget", "a"], "expected PATH and DESTINATION"),
        (["retarget", "a", "b", "--min_tf_version=1.15"], "must be 2.15 or newer"),
        (["inspect", "a", "--jsno"], "jsno"),
        (["bench", "a", "--batch_size=0"], "batch_size"),
        (["bench", "a", "--seconds=soon"], "seconds"),
        (["serve", "models"], "give --model_base_path"),
        (["serve"], "give --model_base_path"),
        (["serve", "--model_base_path=a", "--port=99999"], "at most 65535"),
        (["serve", "--flagfile=missing"], "missing"),
    ],
)
def test_wrong_arguments_exit_with_2(cli, arguments, cause):
    code, out, err = cli(*arguments)
    assert (code, out) == (2, "")
    assert cause in err


def test_a_traceback_is_shown_only_on_request(cli):
    assert cli("verify", "nothing") == (1, "", "jax2tf verify: 'nothing' does not exist.\n")
    assert "Traceback" in cli("verify", "nothing", "--traceback").err


def test_an_interrupt_exits_with_130(cli, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(verify, "run", interrupted)
    assert cli("verify", "model") == (130, "", "")


@pytest.mark.slow
def test_export_is_silent_and_leaves_the_set_up_of_jax_and_keras_to_the_user(tmp_path):
    (tmp_path / "model.py").write_text("""
import sys
assert "jax" not in sys.modules and "keras" not in sys.modules
def double(x):
    return 2 * x
""")
    source = f"{tmp_path}/model.py:double"
    done = run_python("-m", "jax2tf", "export", source, tmp_path / "m", "--input=float32[None]")
    assert (done.returncode, done.stderr) == (0, "")


def test_reading_a_model_is_silent_and_needs_no_jax(saved):
    script = """
import sys
from jax2tf._cli import main
sys.modules["jax"] = sys.modules["jaxlib"] = None
for command in (["inspect"], ["verify"], ["bench", "--seconds=0"]):
    assert main([*command, sys.argv[1]]) == 0
import jax2tf.saved_models.serving.server
"""
    done = run_python("-c", script, saved)
    assert (done.returncode, done.stderr) == (0, "")
    assert "is verified" in done.stdout
