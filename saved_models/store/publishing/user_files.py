"""Telling a model's own files from those that the user put beside them, and keeping the latter.

Names are paths relative to the model's folder. No symbolic link is followed.
"""

import contextlib
import filecmp
import hashlib
import os
import re
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path

from jax2tf._base.errors import ModelError

from ..engines import LITE_FILE
from ..folder import GRAPH_FILES, check_folder
from ..metadata import METADATA_FILE, read_metadata
from ..records import BATCHING_FILE, EXAMPLES_FILE, WARMUP_FILE, batching_parameters, has_own_warmup

# Users write TF Serving's two files and TFLite files too, so a model lists the checksums of ours.
CHECKSUMS_FILE = "assets.extra/jax2tf_checksums"
# While a model is replaced file by file, this lists the files of the old one and of the new one.
UNFINISHED_FILE = ".jax2tf-unfinished"

_SERVING_FILES = (WARMUP_FILE, BATCHING_FILE, LITE_FILE)
_FIXED_NAMES = {
    *("fingerprint.pb", "keras_metadata.pb", "debug/saved_model_debug_info.pb"),
    *(METADATA_FILE, EXAMPLES_FILE, CHECKSUMS_FILE, UNFINISHED_FILE),
}
_FOLDERS = ("variables", "assets", "assets.extra", "debug")
_WEIGHTS = re.compile(r"variables/variables\.(index|data-\d{5}-of-\d{5})")


def is_folder(path: Path) -> bool:
    return path.is_dir(follow_symlinks=False)


def entries(folder: Path) -> list[str]:
    """Everything in the folder, at any depth, with each folder before what it holds."""
    names = []
    for path in sorted(folder.iterdir()):
        names.append(path.name)
        if is_folder(path):
            if os.path.ismount(path):
                raise ModelError(
                    f"'{path}' is a mount point, so the folder around it cannot be replaced. "
                    "Choose another path."
                )
            names += [f"{path.name}/{name}" for name in entries(path)]
    return names


def users_entries(folder: Path) -> list[str]:
    """What the folder holds besides its model, with the folders that lead to it."""
    own, names = _model_files(folder), []
    for name in entries(folder):
        if is_folder(folder / name):
            if name not in _FOLDERS:
                names.append(name)
        elif name not in own and not _WEIGHTS.fullmatch(name):
            names.append(name)
    parents = {name.partition("/")[0] for name in names}
    return sorted({*names, *parents})


def _model_files(folder: Path) -> set[str]:
    graphs = [name for name in GRAPH_FILES if (folder / name).is_file()]
    names = {*_FIXED_NAMES, *graphs[:1], *_our_serving_files(folder)}
    if (folder / UNFINISHED_FILE).exists():
        names.update((folder / UNFINISHED_FILE).read_text("utf-8").splitlines())
    if any(folder.glob("assets/*")):
        with contextlib.suppress(ModelError):  # a damaged model's assets are kept
            for graph in check_folder(folder).meta_graphs:
                names.update(f"assets/{asset.filename}" for asset in graph.asset_file_def)
    return names


def _our_serving_files(folder: Path) -> list[str]:
    present = [name for name in _SERVING_FILES if (folder / name).is_file()]
    if (folder / CHECKSUMS_FILE).exists():
        listed = (folder / CHECKSUMS_FILE).read_text("utf-8", "replace").splitlines()
        return [name for name in present if _checksum_line(folder, name) in listed]
    return [name for name in present if _is_as_written(folder, name)]


def _is_as_written(folder: Path, name: str) -> bool:
    """Format 1 has no checksums, but its serving files follow from its examples and its buckets."""
    if name == WARMUP_FILE:
        return has_own_warmup(folder)
    if name == LITE_FILE:
        return False
    with contextlib.suppress(ModelError):
        if (metadata := read_metadata(folder)) and metadata.batch_buckets:
            written = batching_parameters(metadata.batch_buckets)
            return (folder / name).read_bytes() == written.encode()
    return False


def _checksum_line(folder: Path, name: str) -> str:
    with open(folder / name, "rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}"


def write_checksums(draft: Path) -> None:
    """Claims a new model's serving files, so that a later save can tell if they were changed."""
    names = [name for name in _SERVING_FILES if (draft / name).exists()]
    lines = [f"{_checksum_line(draft, name)}\n" for name in names]
    (draft / CHECKSUMS_FILE).write_text("".join(lines), "utf-8")


def make_room(names: Iterable[str], old: Path, new: Path) -> None:
    """Raises if the new model has something else in the place of one of the user's files."""
    for name in names:
        theirs, ours = old / name, new / name
        if not os.path.lexists(ours) or (is_folder(theirs) and is_folder(ours)):
            continue
        if not (theirs.is_file() and ours.is_file() and filecmp.cmp(theirs, ours, shallow=False)):
            raise ModelError(
                f"'{theirs}' is not as jax2tf wrote it, and the new model needs that name. Move "
                "or delete it, or choose another path."
            )
        ours.unlink()  # a copy, while the user's may be a link


def carry_over(names: Iterable[str], old: Path, new: Path) -> None:
    """Gives the new folder those entries that it lacks. The old one stays whole."""
    missing = [name for name in names if not os.path.lexists(new / name)]
    for name in missing:
        if is_folder(old / name):
            (new / name).mkdir(0o700)
            continue
        try:  # a link keeps the owner, and what is being written to the file
            os.link(old / name, new / name, follow_symlinks=False)
        except OSError, NotImplementedError:
            shutil.copy2(old / name, new / name, follow_symlinks=False)
    for name in reversed(missing):
        if is_folder(new / name):
            keep_access(old / name, new / name)


def keep_access(old: Path, new: Path) -> None:
    """Lets those use the new file or folder who could use the old one, and nobody else."""
    if not old.exists() or new.is_symlink() or old.is_dir() != new.is_dir():
        return
    before, now = old.stat(), new.stat()
    if os.path.samestat(before, now):
        return
    mode = stat.S_IMODE(before.st_mode)
    if before.st_gid != now.st_gid:
        try:
            os.chown(new, -1, before.st_gid)
        except OSError:  # our own group gets no more than everyone had
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with contextlib.suppress(OSError):  # some mounts have no attributes
        shutil.copystat(old, new)  # for access control lists
        os.utime(new, ns=(now.st_atime_ns, now.st_mtime_ns))
    if stat.S_IMODE(new.stat().st_mode) != mode:
        new.chmod(mode)
    if before.st_uid != now.st_uid:
        with contextlib.suppress(OSError):  # only root may give a file away
            os.chown(new, before.st_uid, -1)
