"""Runs the manual's examples, each page from top to bottom, in a new process and an empty folder.

A comment line after a `curl` command is the answer that the command must get. What needs
pretrained weights runs among the slow tests, in tests/examples.
"""

import contextlib
import multiprocessing
import os
import re
import runpy
import shlex
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from jax2tf._cli import main

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^([^#\n].*)\n(?:# (.*))?", re.MULTILINE)

# These need the network or another environment. test_install.py, test_make.py and
# test_other_converters.py cover them.
TESTED_ELSEWHERE = (
    "python3.14 -m venv ",
    "pip install ",
    "make ",
    "python -m tf2onnx.convert ",
    "TF_ENABLE_ONEDNN_OPTS=0 tensorflowjs_converter ",
)

# The heading from which on a page needs pretrained weights.
WEIGHTS_FROM = {"text.md": "## Sentences to embeddings"}
PORT = re.compile(r"\b85[01][01]\b")

# Most pages take less time to run than TensorFlow takes to import, so they share that import.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["jax", "tensorflow", __name__])


def script(page, *, with_weights=False):
    """The page's Python, with a call of `shell` for each command in between."""
    source = page.read_text(encoding="utf-8")
    if page.name in WEIGHTS_FROM and not with_weights:
        source = source[: source.index(WEIGHTS_FROM[page.name])]
    parts = []
    for language, text in BLOCK.findall(source):
        if language == "python":
            parts.append(text)
            continue
        for line, answer in COMMAND.findall(text.replace("\\\n", " ")):
            if not line.startswith(TESTED_ELSEWHERE):
                parts.append(f"shell({shlex.split(line, comments=True)!r}, {answer!r})\n")
    return "".join(parts)


def with_free_ports(text):
    with contextlib.ExitStack() as stack:
        ports = {
            port: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in set(PORT.findall(text))
        }
    text = PORT.sub(lambda match: str(ports[match[0]]), text)
    return text.replace("localhost", "127.0.0.1")


def is_open(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def serving(flags):
    values = dict(flag.split("=", 1) for flag in flags)
    ports = [int(values["--port"]), int(values["--rest_api_port"])]
    with subprocess.Popen([sys.executable, "-m", "jax2tf", "serve", *flags]) as server:
        try:
            deadline = time.monotonic() + 300
            while not all(map(is_open, ports)):
                assert server.poll() is None, "the server stopped"
                assert time.monotonic() < deadline, "the server never opened its ports"
                time.sleep(0.1)
            yield
        finally:
            server.terminate()
    assert server.returncode == 0


def run_page(folder):
    os.chdir(folder)
    os.environ["no_proxy"] = "127.0.0.1"
    with contextlib.ExitStack() as servers:

        def shell(words, answer):
            match words:
                case ["jax2tf", "serve", *flags]:
                    servers.enter_context(serving(flags))
                case ["jax2tf", *arguments]:
                    assert main(arguments) == 0, words
                case ["curl", *_]:
                    assert subprocess.check_output(words, encoding="utf-8").strip() == answer
                case _:
                    raise AssertionError(f"no test runs `{shlex.join(words)}`")

        runpy.run_path(str(folder / "page.py"), {"shell": shell}, "__main__")


def run_examples(page, folder, **options):
    (folder / "page.py").write_text(with_free_ports(script(page, **options)), encoding="utf-8")
    with ProcessPoolExecutor(1, PROCESSES) as process:
        process.submit(run_page, folder).result()


@pytest.mark.parametrize("page", [p for p in PAGES if script(p)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    run_examples(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = [link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", text)]
    for name, _, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
