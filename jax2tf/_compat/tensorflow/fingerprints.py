"""The hash that TensorFlow keeps beside a SavedModel's graph."""

from pathlib import Path

from tensorflow.python.saved_model import fingerprinting_utils


def write_fingerprint(folder: Path) -> None:
    fingerprinting_utils.write_fingerprint(str(folder))
