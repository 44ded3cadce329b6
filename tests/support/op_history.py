"""Rewrites saved_models/store/op_history.py from the op registries of TensorFlow's releases.

Run `python -m tests.support.op_history [FOLDER]`. It downloads one wheel at a time with uv, and
keeps only each one's registry and list of types, in FOLDER if one is named.
"""

import itertools
import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from tensorflow.core.framework import op_def_pb2

from jax2tf.saved_models.store.requirements import attribute_features, fingerprint

RELEASES = [f"2.{minor}" for minor in range(15, 23)]
TABLE = Path(__file__).parents[2] / "saved_models" / "store" / "op_history.py"

# Through the C API, so that neither the wheel's Python nor its dependencies are needed.
DUMP = """
import ctypes, sys
class Buffer(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("length", ctypes.c_size_t)]
library = ctypes.CDLL(sys.argv[1], mode=1)
library.TF_GetAllOpList.restype = ctypes.POINTER(Buffer)
ops = library.TF_GetAllOpList().contents
sys.stdout.buffer.write(ctypes.string_at(ops.data, ops.length))
"""
TEMPLATE = '''\
"""What each TensorFlow release added. `python -m tests.support.op_history` writes this file."""

NEWEST = "{newest}"

# An op, `op.attribute`, `op.attribute=value`, or a type.
ADDED = {{
{added}}}

# The fingerprint of each op's name in the newest release.
KNOWN_OPS = """
{known}
"""
'''


def download(release, folder):
    first = "2.16.1" if release == "2.16" else f"{release}.0"  # there was no 2.16.0
    with tempfile.TemporaryDirectory() as wheel:
        install = [sys.executable, "-m", "uv", "pip", "install", "--no-deps", "--no-cache"]
        install += ["--python-version=3.11", f"--target={wheel}", f"tensorflow-cpu=={first}"]
        subprocess.run(install, check=True)
        header = Path(wheel, "tensorflow/include/tensorflow/core/framework/types.pb.h").read_text()
        (folder / f"{release}.types").write_text(" ".join(re.findall(r"(DT_\w+) = \d+,", header)))
        dump = [sys.executable, "-c", DUMP, f"{wheel}/tensorflow/libtensorflow_cc.so.2"]
        (folder / f"{release}.ops").write_bytes(subprocess.check_output(dump))


def features(release, folder):
    """Everything that the release has, each with what it is a part of."""
    if not (folder / f"{release}.ops").exists():
        download(release, folder)
    types = (folder / f"{release}.types").read_text().split()
    found = {name: None for name in types if not name.endswith("_REF")}
    for op in op_def_pb2.OpList.FromString((folder / f"{release}.ops").read_bytes()).op:
        if op.name.startswith("_"):  # only the optimizer makes these
            continue
        found[op.name] = None
        for attribute in op.attr:
            name, *values = attribute_features(op.name, attribute.name, attribute.allowed_values)
            found |= {name: op.name} | dict.fromkeys(values, name)
    return found


def wrapped(words, indent=""):
    return textwrap.fill(" ".join(words), 100, initial_indent=indent, subsequent_indent=indent)


def main(folder):
    releases = {release: features(release, folder) for release in RELEASES}
    added = ""
    for (_, before), (release, after) in itertools.pairwise(releases.items()):
        # What comes with a new op or attribute goes without saying.
        new = [
            n for n, whole in after.items() if n not in before and (not whole or whole in before)
        ]
        added += f'    "{release}": """\n{wrapped(sorted(new), " " * 8)}\n    """,\n'
    ops = [name for name, whole in after.items() if not whole and not name.startswith("DT_")]
    known = "\n".join(textwrap.wrap("".join(sorted(map(fingerprint, ops))), 100))
    TABLE.write_text(TEMPLATE.format(newest=release, added=added, known=known))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
