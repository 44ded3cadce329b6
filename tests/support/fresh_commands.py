"""Runs each `jax2tf` command in a process that has loaded no op library, and not JAX either.

TensorFlow cannot unload a library. The processes are forks, so that they share its import.
"""

import contextlib
import io
import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from jax2tf._cli import main
from jax2tf._compat.tensorflow.startup import import_tensorflow_alone


class Result(NamedTuple):
    code: int
    text: str
    modules: list[str]  # the top-level ones that were imported


def run_all(commands, folder):
    """The result of each command, run in `folder`, under the same key."""
    command = [sys.executable, "-m", __spec__.name, json.dumps(commands, default=str), folder]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], timeout=600)
    return {key: Result(*result) for key, result in json.loads(output).items()}


def _run(arguments):
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        code = main(arguments)
    return Result(code, text.getvalue(), [name for name in sys.modules if "." not in name])


if __name__ == "__main__":
    import_tensorflow_alone()
    os.chdir(sys.argv[2])
    results = {}
    for key, arguments in json.loads(sys.argv[1]).items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            results[key] = process.submit(_run, arguments).result()
    print(json.dumps(results))
