"""Runs the benchmarks: `python -m benchmarks [--output=DIR] [topic[:name,...] ...]`.

With no topic, all of them run. Names narrow a topic, as in `models:depthwise,minilm`.
"""

import importlib
import pkgutil
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from absl import app, flags, logging

import benchmarks
from benchmarks import _report

OUTPUT = flags.DEFINE_string("output", "build/benchmarks", "Folder for the table and the plot.")
TOPICS = [
    name
    for _, name, is_package in pkgutil.iter_modules(benchmarks.__path__)
    if not (is_package or name.startswith("_") or name in ("families", "harness"))
]
TOPICS.sort(key=lambda name: name != "models")  # which makes the exports that others reuse


def main(argv: Sequence[str]) -> None:
    chosen = [argument.replace(":", ",").split(",") for argument in argv[1:] or TOPICS]
    if unknown := [topic for topic, *_ in chosen if topic not in TOPICS]:
        raise app.UsageError(f"no topic {unknown[0]!r}; choose from {', '.join(TOPICS)}.")
    logging.set_verbosity(logging.WARNING)
    rows, failed = [], []
    print(_report.HEADER)
    try:
        for topic, *names in chosen:
            start = time.monotonic()
            try:
                for row in importlib.import_module(f"benchmarks.{topic}").run(*names):
                    rows.append(row)
                    print(_report.line(row), flush=True)
            except Exception:
                traceback.print_exc()
                failed.append(topic)
            print(f"{topic} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    finally:  # A run takes minutes, so an interrupted one keeps what it has measured.
        _report.write(rows, Path(OUTPUT.value))
        print(f"Wrote performance.md and performance.png in {OUTPUT.value}")
    if failed:
        raise SystemExit(f"These topics failed: {', '.join(failed)}.")


if __name__ == "__main__":
    app.run(main)
