"""`make` finds the right Python, whichever is the default, or says at once how to get it."""

import shutil
import subprocess
import sys

import pytest

from tests.test_docs import ROOT


@pytest.fixture
def make(tmp_path):
    """Runs the Makefile where `python3` is the wrong version, and there is no other and no uv."""
    for name in ("Makefile", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    (tmp_path / "setup.py").touch()
    tools = tmp_path / "bin"
    tools.mkdir()
    for name in ("make", "cat"):
        (tools / name).symlink_to(shutil.which(name))
    (tools / "python3").symlink_to(shutil.which("false"))
    return lambda target: subprocess.run(
        ["make", target], cwd=tmp_path, env={"PATH": str(tools)}, capture_output=True, text=True
    )


@pytest.mark.parametrize("target", ["demo", "test"])
def test_without_the_right_python(make, target, tmp_path):
    done = make(target)
    assert done.returncode
    assert "needs Python 3.14" in done.stderr.splitlines()[0]
    assert not (tmp_path / ".venv").exists()


def test_an_environment_of_another_python_is_not_used(make, tmp_path):
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").symlink_to(shutil.which("false"))
    assert "Delete it" in make("test").stderr


def test_the_right_python_is_found_beside_the_default(make, tmp_path):
    (tmp_path / "bin/python3.14").symlink_to(sys.executable)
    assert make("right-python").returncode == 0
    assert "version = 3.14." in (tmp_path / ".venv/pyvenv.cfg").read_text()
