"""Publishing file by file, on a mount that cannot rename a folder, such as a bucket's."""

import contextlib
import errno
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock

from jax2tf._base.errors import ModelError

from ..folder import GRAPH_FILES
from .user_files import UNFINISHED_FILE, entries, is_folder, users_entries

# How mounts say that they lack an operation. gcsfuse's EMFILE is for a folder with too many files.
UNSUPPORTED = frozenset(
    {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}
    | {errno.EPERM, errno.EXDEV, errno.EMFILE}
)
# How long a killed export, on any machine, keeps the next one waiting.
_LEASE_SECONDS = 30.0
_WAIT_SECONDS = 120.0


@contextlib.contextmanager
def ignoring(codes: Collection[int]) -> Iterator[None]:
    """Leaves the block on an OSError with one of these numbers."""
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise


def move_file(source: Path, target: Path) -> None:
    with ignoring(UNSUPPORTED):
        source.replace(target)
        return
    shutil.copyfile(source, target, follow_symlinks=False)


def fill(draft: Path, target: Path) -> None:
    """The old graph file goes first and the new one comes last, so no reader loads a mixture."""
    target.mkdir(exist_ok=True)
    lock = draft.parent.with_name(f".jax2tf-lock-{target.name}")
    try:
        with filelock.SoftFileLease(lock, lease_duration=_LEASE_SECONDS, timeout=_WAIT_SECONDS):
            _replace_files(draft, target)
    except filelock.Timeout:
        raise ModelError(
            f"another export is writing '{target}'. If there is none, delete '{lock}'."
        ) from None


def _replace_files(draft: Path, target: Path) -> None:
    kept = set(users_entries(target))
    old = [name for name in entries(target) if name not in kept and name != UNFINISHED_FILE]
    new = [name for name in entries(draft) if name not in kept]
    own = {*old, *new} - set(users_entries(draft))
    (target / UNFINISHED_FILE).write_text("".join(f"{name}\n" for name in sorted(own)), "utf-8")
    for name in sorted(old, key=lambda name: name not in GRAPH_FILES):
        if not is_folder(target / name):
            (target / name).unlink()
    for name in sorted(new, key=lambda name: name in GRAPH_FILES):
        if is_folder(draft / name):
            (target / name).mkdir(exist_ok=True)
        else:
            move_file(draft / name, target / name)
    for name in set(old) - set(new):
        with contextlib.suppress(OSError):  # a file is gone already
            os.rmdir(target / name)
    (target / UNFINISHED_FILE).unlink()
