"""Which engine `backend="fastest"` chose for each shape, and the TFLite file that it may store."""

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

type EngineName = Literal["plain ops", "XLA", "LiteRT", "LiteRT on one thread"]
type ShapeKey = tuple[str, frozenset[tuple[str, tuple[int, ...]]]]


@dataclasses.dataclass(frozen=True)
class Choice:
    """The engine that serves one shape of a signature, and the time that each one took."""

    signature: str
    shapes: dict[str, list[int]]
    engine: EngineName
    milliseconds: dict[EngineName, float]

    @property
    def is_lite(self) -> bool:
        return self.engine in ("LiteRT", "LiteRT on one thread")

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
