"""Shows the stages of an export once it has taken a few seconds.

A terminal gets one line, which is rewritten and then erased. Anywhere else, the stages go to the
logger "jax2tf.progress". Setting that logger's level to WARNING turns both off.
"""

import contextlib
import contextvars
import logging
import sys
import threading
import time
from collections.abc import Iterator

from jax2tf._base.types import StrPath

_QUIET_SECONDS = 4.0
_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_BETWEEN_REMINDERS = 15.0

_log = logging.getLogger("jax2tf.progress")
_log.setLevel(_log.level or logging.INFO)  # the root logger's default level would hide the stages
_current = contextvars.ContextVar["_Progress | None"]("progress", default=None)


@contextlib.contextmanager
def showing_stages(path: StrPath, first: str) -> Iterator[None]:
    """Inside the block, which exports to `path`, `begin_stage` says what happens next."""
    progress = _Progress(path, first)
    # One stage can take minutes, so another thread watches the clock.
    watcher = threading.Thread(target=progress.watch, name="jax2tf progress", daemon=True)
    with _current.set(progress):
        watcher.start()
        try:
            yield
        finally:
            progress.has_ended.set()
            watcher.join()
            progress.erase()


def begin_stage(text: str) -> None:
    """Names the work that starts now, such as "Writing the model". Outside an export, a no-op."""
    if progress := _current.get():
        progress.stage = text
        progress.show()


@contextlib.contextmanager
def stage(text: str) -> Iterator[None]:
    """A stage within another, which goes on after the block."""
    outer = progress.stage if (progress := _current.get()) else ""
    begin_stage(text)
    try:
        yield
    finally:
        if progress:
            progress.stage = outer


class _Progress:
    def __init__(self, path: StrPath, stage: str) -> None:
        self.stage, self.has_ended = stage, threading.Event()
        self._path, self._start, self._lock = path, time.monotonic(), threading.Lock()
        self._terminal = sys.stderr if sys.stderr and sys.stderr.isatty() else None
        self._width = 0
        self._logged_stage, self._logged_at = "", 0.0

    def watch(self) -> None:
        while not self.has_ended.wait(_SECONDS_BETWEEN_LOOKS):
            self.show()

    def show(self) -> None:
        with self._lock:
            stage, seconds = self.stage, time.monotonic() - self._start
            if seconds < _QUIET_SECONDS or not _log.isEnabledFor(logging.INFO):
                return
            line = f"{stage} [{seconds:.0f} s]"
            is_due = seconds - self._logged_at >= _SECONDS_BETWEEN_REMINDERS
            if self._terminal:
                self._width = max(self._width, len(line))
                self._draw(f"\r{line:{self._width}}")
            elif is_due or stage != self._logged_stage:
                self._logged_stage, self._logged_at = stage, seconds
                self._log(f"Exporting {self._path}: {line}")

    def erase(self) -> None:
        if self._width:
            self._draw(f"\r{'':{self._width}}\r")

    def _draw(self, text: str) -> None:
        with contextlib.suppress(OSError):  # an export outlives its terminal
            print(text, end="", file=self._terminal, flush=True)

    def _log(self, text: str) -> None:
        if _log.hasHandlers():
            _log.info("%s", text)
        else:  # where logging is not set up, Python would print only warnings
            logging.StreamHandler().handle(logging.makeLogRecord({"msg": text}))
