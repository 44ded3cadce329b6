"""Which engine `backend="fastest"` chose for each shape, and the TFLite file that it may store."""

import contextlib
import dataclasses
import hashlib
from pathlib import Path
from typing import Literal

from jax2tf._base.types import NamedArrays

LITE_FILE = "assets.extra/jax2tf.tflite"
# The output that says whether the others are JAX's. The rest are numbered by their sorted names.
IN_RANGE = "in_range"
# The index holds a checksum of each weight.
_SOURCES = ("saved_model.pb", "variables/variables.index")

# "TensorFlow" stands for a signature that has only one form there.
type EngineName = Literal["TensorFlow", "plain ops", "XLA", "LiteRT on one thread", "LiteRT"]
type ShapeKey = tuple[str, frozenset[tuple[str, tuple[int, ...]]]]

LITE_ENGINES: tuple[EngineName, ...] = ("LiteRT on one thread", "LiteRT")


@dataclasses.dataclass(frozen=True)
class Choice:
    """The engine that serves one shape of a signature, and the time that each one took."""

    signature: str
    shapes: dict[str, list[int]]
    engine: EngineName
    milliseconds: dict[EngineName, float]

    @property
    def is_lite(self) -> bool:
        return self.engine in LITE_ENGINES

    @property
    def key(self) -> ShapeKey:
        return self.signature, frozenset((name, tuple(s)) for name, s in self.shapes.items())

    @property
    def lite_signature(self) -> str:
        """Its name in the TFLite file."""
        text = repr((self.signature, sorted(self.shapes.items())))
        return f"shape_{hashlib.sha256(text.encode()).hexdigest()[:16]}"

    def __str__(self) -> str:
        shapes = ", ".join(f"{name}={shape}" for name, shape in self.shapes.items())
        times = ", ".join(f"{name} {time:.3g} ms" for name, time in self.milliseconds.items())
        return f"{shapes or 'no inputs'}: {self.engine} ({times})"


def shape_key(signature: str, inputs: NamedArrays) -> ShapeKey:
    return signature, frozenset([(name, array.shape) for name, array in inputs.items()])


def lite_digest(folder: Path, content: bytes) -> str:
    """Changes with the TFLite file, and with the graph and the weights that it stands in for."""
    digest = hashlib.sha256(content)
    for name in _SOURCES:
        digest.update((folder / name).read_bytes())
    return digest.hexdigest()


def digest_of_copy(digest: str, source: Path, copy: Path) -> str:
    """For a copy whose graph computes the same. A digest that did not fit stays as it is."""
    with contextlib.suppress(OSError):
        content = (source / LITE_FILE).read_bytes()
        if lite_digest(source, content) == digest:
            return lite_digest(copy, content)
    return digest
