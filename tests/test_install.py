"""The package works when it is installed away from the checkout, with no extras."""

import subprocess
import sys

import pytest
from uv import find_uv_bin

from tests.test_docs import BLOCK, ROOT


@pytest.mark.slow
def test_mypy_sees_an_editable_install_from_another_folder(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    run("git", "clone", ROOT, "clone")
    run(find_uv_bin(), "venv", "--python", sys.executable, "env")
    run(find_uv_bin(), "pip", "install", "--python", "env", "--no-deps", "--editable", "clone")
    (tmp_path / "use.py").write_text("import jax2tf\n\njax2tf.save('model', abs, backend=1)\n")
    found = run(sys.executable, "-m", "mypy", "--python-executable=env/bin/python", "use.py")
    assert 'use.py:3: error: Argument "backend" to "save" has incompatible type' in found
    find = "import importlib.util; print(importlib.util.find_spec('primitives'))"
    assert run("env/bin/python", "-I", "-c", find) == "None\n"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_readme_example_runs_in_an_empty_environment(source, tmp_path):
    def run(*command, status=0):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode == 0) == (status == 0), done.stderr[-3000:]
        return done.stdout + done.stderr

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", ROOT, "clone")
        run(find_uv_bin(), "build", "--out-dir", "dist", "clone")
        (package,) = tmp_path.glob("dist/*.whl")
    run(find_uv_bin(), "venv", "--python", sys.executable, "env")
    run(find_uv_bin(), "pip", "install", "--python", "env", package)

    (installed,) = tmp_path.glob("env/lib/*/site-packages/jax2tf")
    assert (installed / "py.typed").exists()
    assert not (installed.parent / "primitives").exists()
    blocks = BLOCK.findall((ROOT / "README.md").read_text(encoding="utf-8"))
    first = next(text for language, text in blocks if language == "python")
    run("env/bin/python", "-c", first)
    assert "serving_default" in run("env/bin/jax2tf", "inspect", "model")
    assert "[serve]" in run("env/bin/jax2tf", "serve", "--model_base_path=model", status=1)
