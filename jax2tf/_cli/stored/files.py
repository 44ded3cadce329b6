"""Telling a path from a reference, and reading the files that hold named arrays."""

import contextlib
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..._base.errors import Error, ModelError, first_line, import_extra
from ..errors import UsageError

_LFS_POINTER = b"version https://git-lfs"


def as_path(flag: str, text: str) -> Path | None:
    """The file or folder that the flag names, or None for a reference."""
    if os.path.exists(path := os.path.expanduser(text)):
        return Path(path)
    place, _, attribute = text.rpartition(":")
    is_name = all(part.isidentifier() for part in attribute.split("."))
    is_module = all(part.isidentifier() for part in place.split("."))
    if place.endswith(".py") or (is_module and is_name):
        return None
    raise UsageError(
        f"--{flag}={text} is no file or folder, and no reference such as model.py:{flag}."
    )


@contextlib.contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """A damaged file makes a library fail in any way."""
    try:
        yield
    except Error, MemoryError, PermissionError:
        raise
    except Exception as error:
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
        if pointer := next(filter(_is_lfs_pointer, files), None):
            problem = f"{pointer} is only a Git LFS pointer. Run `git lfs pull` to get the file."
        else:
            problem = (
                f"cannot read {path} as {kind} ({first_line(error):.200}). If it was cut "
                "short, copy it again."
            )
        raise ModelError(problem) from error


def _is_lfs_pointer(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)

    safetensors = import_extra("safetensors.numpy", "checkpoints")
    with reading(path, "a safetensors file"):
        return safetensors.load_file(path)


def read_npz(path: Path) -> dict[str, np.ndarray] | list[np.ndarray]:
    """The arrays as they were given to `np.savez`: by name, or by position."""
    with reading(path, "an .npz file"), path.open("rb") as stream:
        file = np.lib.npyio.NpzFile(stream, allow_pickle=False)
        arrays = {name: _member(file, name, path) for name in file.files}
    if not arrays:
        raise ModelError(f"{path} holds no arrays.")
    positions = [f"arr_{index}" for index in range(len(arrays))]
    return [arrays[name] for name in positions] if arrays.keys() == set(positions) else arrays


def _member(file: np.lib.npyio.NpzFile, name: str, path: Path) -> np.ndarray:
    try:
        array = file[name]
    except ValueError:
        if not _stored_dtype(path, name).hasobject:
            raise
        raise ModelError(
            f"'{name}' in {path} holds Python objects, and unpickling them could run any code. "
            "Save one array of numbers or strings under each name, such as 'dense/kernel'."
        ) from None
    if not isinstance(array, np.ndarray):
        raise ModelError(f"'{name}' in {path} is no array. Write the file with np.savez.")
    if array.dtype.kind == "V":
        raise ModelError(
            f"'{name}' in {path} holds raw bytes, which is all that np.savez keeps of a type such "
            "as bfloat16. Save it as float32, or use safetensors."
        )
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _stored_dtype(path: Path, name: str) -> np.dtype:
    npy = np.lib.format
    with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as stream:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        return read(stream)[2]
