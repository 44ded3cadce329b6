"""Adds what the search finds to a `VerificationError`, in a bounded time and whatever happens."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

import jax
import tensorflow as tf

from jax2tf._base.errors import VerificationError

from ...progress import begin_stage
from ...store.folder import brief
from .mismatch import Mismatch, Suspect
from .search import Finding, Search
from .sides import PlainOps, Side

_SECONDS = 60.0
_TIMES_THE_EXPORT = 3  # for a model that took long to convert and to check
_OUT_OF_TIME = "The search for the equation at fault was stopped, as it took too long."
_CAPTURED_WRONGLY = (
    "The traced program differs even when JAX runs it, so no equation was converted wrongly. "
    "Check that fn computes the same for every size and in every call."
)


@contextlib.contextmanager
def explaining_mismatches(
    sides: Sequence[Side], otherwise: str, *, if_reduced: bool = True
) -> Iterator[None]:
    """Looks for the cause of a failed verification that leaves the block.

    Args:
      sides: the stages of the conversion that can be tried apart, in their order.
      otherwise: where the fault is if it shows in none of them.
      if_reduced: False if a model in a lower precision has passed in full precision before.
    """
    start = time.monotonic()
    try:
        yield
    except Mismatch as mismatch:
        if mismatch.is_reduced and not if_reduced:
            raise VerificationError(str(mismatch)) from mismatch.__cause__
        begin_stage("Looking for the equation at fault")
        seconds = max(_SECONDS, _TIMES_THE_EXPORT * (time.monotonic() - start))
        text = _Inquiry(sides, otherwise, seconds).account(mismatch)
        raise VerificationError(f"{mismatch}\n{text}".rstrip()) from mismatch.__cause__


class _Inquiry:
    def __init__(self, sides: Sequence[Side], otherwise: str, seconds: float) -> None:
        self._sides, self._otherwise = sides, otherwise
        self._end = time.monotonic() + seconds
        self._finding, self._outcome = Finding(""), _OUT_OF_TIME

    def account(self, mismatch: Mismatch) -> str:
        try:
            # A wrong value can keep a compiled loop from ending, and nothing interrupts those.
            thread = threading.Thread(target=self._run, args=[mismatch.suspects()], daemon=True)
            thread.start()
            thread.join(max(0, self._end - time.monotonic()))
        except Exception as error:
            self._outcome = _failed(error)
        except KeyboardInterrupt:  # whoever cannot wait still wants the original error
            self._outcome = "The search for the equation at fault was interrupted."
        self._end = 0
        if mismatch.is_reduced:  # the search runs in full precision
            return self._finding.text if self._finding.is_fault else ""
        return f"{self._finding.text} {self._outcome}".strip()

    def _run(self, suspects: Sequence[Suspect]) -> None:
        try:
            with jax.default_device(jax.devices("cpu")[0]), tf.device("CPU"):
                for finding in self._findings(suspects):
                    self._finding = finding
                    if not self._end:
                        return
        except TimeoutError:
            pass
        except Exception as error:
            self._outcome = _failed(error)
        else:
            self._outcome = ""

    def _findings(self, suspects: Sequence[Suspect]) -> Iterator[Finding]:
        for suspect in suspects if self._sides else ():
            with suspect.function.dtypes():
                search = Search(suspect, self._end)
                if search.is_captured_wrongly():
                    yield Finding(_CAPTURED_WRONGLY)
                    return
                for side in self._sides:
                    if search.shows_in(side):
                        yield from search.findings(side)
                        return
        text = f"The fault is in {self._otherwise}."
        if self._sides:
            form = "its plain ops give" if isinstance(self._sides[0], PlainOps) else "XLA gives"
            text = f"Run apart from the written model, {form} JAX's values. {text}"
        yield Finding(text)


def _failed(error: Exception) -> str:
    return f"The search for the equation at fault failed: {type(error).__name__}: {brief(error)}"
