"""Errors that belong to the command line."""

import contextlib
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType

from .._base.errors import Error

_NOT_THE_USERS = ("<", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


class UsageError(Error):
    """The command was given the wrong arguments."""


@contextlib.contextmanager
def checking_flags() -> Iterator[None]:
    """For library code that raises ValueError on a value that came from a flag."""
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from None


def check_target(min_tf_version: str | None, platforms: Sequence[str] | None = None) -> None:
    """This imports JAX, so call it after the user's file has set JAX's environment variables."""
    from .._xla import Target

    with checking_flags():
        Target(min_tf_version, platforms)


@contextlib.contextmanager
def running_users_code() -> Iterator[None]:
    """Reports whatever the user's code raises with its line, in place of a traceback."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        places = [f"{f.f_code.co_filename}:{line}: " for f, line in frames if _is_users(f)]
        raise Error(f"{''.join(places[-1:])}{type(error).__name__}: {error}") from error


def _is_users(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package != "jax2tf" and not frame.f_code.co_filename.startswith(_NOT_THE_USERS)
