"""Which TensorFlow will read a module, and what that one understands."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
import tensorflow as tf

from .._compat.tensorflow.tf_runtime import installed_versions

type Version = tuple[int, ...]


class Reader(NamedTuple):
    """A TensorFlow release, with the XlaCallModule and StableHLO versions that it runs."""

    release: Version
    op_version: int
    stablehlo: Version

    @property
    def name(self) -> str:
        return dotted(self.release)

    @property
    def reads_shardy(self) -> bool:
        return self.op_version >= 10

    @property
    def reads_accuracy_hints(self) -> bool:
        return self.stablehlo >= (1, 10)

    @property
    def reads_composites(self) -> bool:
        """Earlier releases cannot resolve symbolic sizes inside a composite op."""
        return self.release >= (2, 22)


READERS = (
    Reader((2, 15), 8, (0, 14, 0)),
    Reader((2, 16), 9, (0, 17, 0)),
    Reader((2, 17), 9, (1, 0, 0)),  # it reads 1.1, but cannot compile that version's gathers
    Reader((2, 18), 9, (1, 7, 0)),
    Reader((2, 19), 9, (1, 9, 0)),
    Reader((2, 20), 10, (1, 12, 0)),
    Reader((2, 21), 10, (1, 13, 0)),
    Reader((2, 22), 10, (1, 20, 0)),
)
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


@dataclasses.dataclass(frozen=True)
class Target:
    """Where a module must run. None is the installed TensorFlow, and JAX's default platform."""

    min_tf_version: str | None = None
    platforms: Sequence[str] | None = None
    disabled_checks: Sequence[jax.export.DisabledSafetyCheck] = ()

    def __post_init__(self) -> None:
        if self.min_tf_version is not None:
            reader_for(self.min_tf_version)
        if self.platforms is not None:
            object.__setattr__(self, "platforms", checked_platforms(self.platforms, "platforms"))
        object.__setattr__(self, "disabled_checks", tuple(self.disabled_checks))

    @property
    def reader(self) -> Reader:
        installed = _installed_reader()
        if self.min_tf_version is None:
            return installed
        return min(reader_for(self.min_tf_version), installed)


def checked_platforms(names: Sequence[str], argument: str) -> tuple[str, ...]:
    if not (names and isinstance(names, list | tuple) and all(n in _PLATFORMS for n in names)):
        raise ValueError(
            f"{argument} must be a sequence containing a subset of "
            f"{{'cpu', 'cuda', 'rocm', 'tpu'}}, but got {names!r}."
        )
    return tuple(dict.fromkeys(names))


def reader_for(min_tf_version: str) -> Reader:
    is_text = isinstance(min_tf_version, str)  # as a number, 2.20 would be 2.2
    if not (is_text and re.fullmatch(r"\s*\d{1,4}(\.\d{1,4}){1,2}\s*", min_tf_version)):
        raise ValueError(
            f"min_tf_version must be a string such as '2.18', but got {min_tf_version!r}."
        )
    readers = [reader for reader in READERS if reader.release <= parsed(min_tf_version)]
    if not readers:
        raise ValueError(
            f"min_tf_version must be {READERS[0].name} or newer, but got {min_tf_version!r}."
        )
    return readers[-1]


@functools.cache
def _installed_reader() -> Reader:
    op_version, stablehlo = installed_versions()
    return Reader(parsed(tf.__version__)[:2], op_version, parsed(stablehlo))


def parsed(version: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", version)))


def dotted(version: Version) -> str:
    return ".".join(map(str, version))
