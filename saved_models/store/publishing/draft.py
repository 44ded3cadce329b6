"""Putting a finished model in its place in one step, so that no reader sees a part of one.

A model is written in a hidden staging folder beside its target. The writer holds a lock in that
folder, which the system releases however the process ends, so an unlocked one is a leftover.
Only its owner can enter a staging folder.
"""

import contextlib
import ctypes
import dataclasses
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import filelock
import tensorflow as tf

from jax2tf._base.errors import Error, ModelError
from jax2tf._base.types import StrPath

from ..folder import brief, is_saved_model, is_version, local_path, versions
from . import in_place, user_files

type Version = int | Literal["next"] | None

_STAGING_PREFIX = ".jax2tf-staging-"
_OCCUPIED = (errno.ENOTEMPTY, errno.EEXIST)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@dataclasses.dataclass
class Draft:
    """Write at `path`. Once the block has ended, `published` says where that went."""

    path: Path
    published: Path


@contextlib.contextmanager
def publishing(path: StrPath, version: Version = None) -> Iterator[Draft]:
    """Gives an empty folder, which becomes `path`, or a version under it, if the block succeeds."""
    given, target = local_path(path), check_target(path, version)
    parent = target.parent if version is None else target
    with _explain_write_errors(given), _staging(parent) as staging:
        draft = Draft(staging / "new", given)
        draft.path.mkdir()
        yield draft
        _flush(draft.path, *draft.path.rglob("*"))
        if version is None:
            _replace(draft.path, target)
        else:
            draft.published = given / _add_version(draft.path, target, version)
        _flush(parent)


def check_target(path: StrPath, version: Version = None) -> Path:
    """Raises if a model could not be published there. Returns the path with links resolved."""
    given = local_path(path)
    with _explain_write_errors(given):
        target = local_path(given.resolve())
        if version is None:
            _check_replaceable(target)
        else:
            _free_version(target, version)
    return target


@contextlib.contextmanager
def publishing_file(path: StrPath) -> Iterator[Path]:
    """Gives the path to write a file at, which replaces `path` if the block succeeds."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise ModelError(f"'{path}' is a folder. Name the file to write.")
    if target.exists() and not target.is_file():
        raise ModelError(f"'{path}' is a device or a pipe. Name a file to write.")
    with _explain_write_errors(Path(path)), _staging(target.parent) as staging:
        draft = staging / f"new{target.suffix}"
        yield draft
        _flush(draft)
        user_files.keep_access(target, draft)
        in_place.move_file(draft, target)


def _check_replaceable(target: Path) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise ModelError(f"'{target}' is a file, which save does not replace. Choose another path.")
    entries = set(os.listdir(target)) - {".DS_Store"}
    if is_saved_model(target) or user_files.UNFINISHED_FILE in entries:
        entries.clear()
    elif versions(target):
        raise ModelError(
            f"'{target}' holds numbered versions, which save does not replace. "
            'Pass version="next" to add one.'
        )
    if not entries and os.path.ismount(target):
        raise ModelError(
            f"'{target}' is a mount point, which cannot be replaced in one step. Save to a folder "
            "inside it, or pass version=."
        )
    if entries:
        raise ModelError(
            f"'{target}' holds files that are not part of a SavedModel "
            f"({', '.join(sorted(entries)[:5])}), and save replaces only a SavedModel or an empty "
            "folder. Choose another path, or move them."
        )


def _free_version(base: Path, version: Version) -> int:
    text = str(version)  # of a NumPy integer too, or the digits from a script's arguments
    if text != "next" and not (text.isdecimal() and is_version(Path(text))):
        raise ModelError(f'version must be a whole number from 0 up, or "next", not {version!r}.')
    if is_saved_model(base):
        raise ModelError(
            f"'{base}' is a SavedModel, but with version= the path is the folder that holds the "
            "versions. Name its parent, or another folder."
        )
    taken = versions(base) if base.exists() else {}
    number = max([0, *taken]) + 1 if text == "next" else int(text)
    if number in taken:
        raise ModelError(
            f"version {number} already exists at '{taken[number]}', and a server may have loaded "
            'it. Pass a new number, or version="next".'
        )
    return number


def _add_version(draft: Path, base: Path, version: Version) -> str:
    while True:
        target = base / str(_free_version(base, version))
        if _move_if_free(draft, target):
            return target.name


def _move_if_free(draft: Path, target: Path) -> bool:
    with in_place.ignoring(in_place.UNSUPPORTED):
        return _rename_if_free(draft, target)
    try:
        target.mkdir()
    except FileExistsError:
        return False
    try:
        in_place.fill(draft, target)
    except BaseException:
        _remove(target)
        raise
    return True


def _replace(draft: Path, target: Path) -> None:
    while not _take_over(draft, target):
        pass
    try:
        replaced = _swap(draft, target)
    except OSError as error:
        if error.errno not in in_place.UNSUPPORTED:
            raise
        in_place.fill(draft, target)
        return
    if replaced:  # a file may have come since
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            user_files.carry_over(user_files.users_entries(replaced), replaced, target)


def _take_over(draft: Path, target: Path) -> bool:
    """Gives the draft the target's permissions and the user's files. False if that changed."""
    if (seen := _identity(target)) is None:
        return True
    try:
        _check_replaceable(target)
        theirs = user_files.users_entries(target)
        if _identity(target) != seen:
            return False
        user_files.make_room(theirs, target, draft)
        ours = [".", *user_files.entries(draft)]
        user_files.carry_over(theirs, target, draft)
        for name in reversed(ours):
            user_files.keep_access(target / name, draft / name)
    except FileNotFoundError, ModelError:
        if _identity(target) == seen:
            raise
        return False
    return True


def _identity(folder: Path) -> tuple[int, int] | None:
    """Changes when a racing export replaces the folder."""
    try:
        status = folder.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_ctime_ns


def _swap(draft: Path, target: Path) -> Path | None:
    """Moves the draft to the target. Returns where the folder that was there is now."""
    replaced = None
    while not _rename_if_free(draft, target):
        with contextlib.suppress(FileNotFoundError):  # a racing export moved it first
            _check_replaceable(target)
        if _exchange(draft, target):
            return draft
        # For a moment there is no model. After a kill here, the next save puts the old one back.
        previous = draft.with_name("previous")
        _remove(previous)
        previous.mkdir()
        with contextlib.suppress(FileNotFoundError):
            replaced = target.rename(previous / target.name)
    return replaced


def _rename_if_free(draft: Path, target: Path) -> bool:
    with in_place.ignoring(_OCCUPIED):
        draft.rename(target)
        return True
    return False


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders at once; false where the system or the file system can't."""
    if sys.platform == "win32":
        return False
    libc = ctypes.CDLL(None)
    swap = getattr(libc, "renameat2", None)
    if swap is not None:
        return swap(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0
    swap = getattr(libc, "renamex_np", None)  # macOS
    return swap is not None and swap(bytes(first), bytes(second), _RENAME_EXCHANGE) == 0


@contextlib.contextmanager
def _staging(parent: Path) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        while True:
            staging = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=parent))
            # Until it is locked, a racing export may take it for a leftover.
            with contextlib.suppress(FileNotFoundError, BlockingIOError):
                has_locks = stack.enter_context(_locked(staging))
                break
        stack.callback(_discard, staging)
        if has_locks:  # or there is no telling a leftover from a running export's folder
            for leftover in set(parent.glob(f"{_STAGING_PREFIX}*")) - {staging}:
                with contextlib.suppress(OSError), _locked(leftover) as is_locked:
                    if is_locked:
                        _discard(leftover)
        yield staging


@contextlib.contextmanager
def _locked(staging: Path) -> Iterator[bool]:
    """Gives whether the file system has locks. Raises if another export holds this one."""
    with open(staging / "lock", "a") as lock:
        try:
            is_ours = filelock.lock_descriptor(lock.fileno(), blocking=False)
        except OSError:
            is_ours = None
        if is_ours is False:
            raise BlockingIOError(lock.name)
        if is_ours and not os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name)):
            raise FileNotFoundError(lock.name)
        yield bool(is_ours)


def _discard(staging: Path) -> None:
    for previous in staging.glob("previous/*"):
        if (staging / "new").exists():  # its successor was never published
            _rename_if_free(previous, staging.parent / previous.name)
    # Renamed first, so that no export can lock a folder that is half removed and then use it.
    with contextlib.suppress(OSError):
        staging = staging.rename(staging.with_name(f"{staging.name}x"))
    _remove(staging)


def _remove(folder: Path) -> None:
    for parent, _, _ in folder.walk():
        if not os.access(parent, os.W_OK):  # or it could not be emptied
            with contextlib.suppress(OSError):
                parent.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _flush(*paths: Path) -> None:
    """Without this, a power cut soon after the rename could leave empty files under the name."""
    for path in paths:
        # Windows cannot open a folder, and some mounts flush no folders, or nothing at all.
        with in_place.ignoring({*in_place.UNSUPPORTED, errno.EACCES}):
            descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


@contextlib.contextmanager
def _explain_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Error:  # some are also TensorFlow's
        raise
    except (OSError, tf.errors.OpError) as error:
        cause = error.strerror if isinstance(error, OSError) else brief(error)
        raise ModelError(f"cannot save to '{path}': {cause or error}.") from error
