"""A failed comparison, with what the search for its cause starts from."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from jax2tf._base.errors import VerificationError

from ...capture.traced_signature import TracedSignature
from ...store.records import Case


class Suspect(NamedTuple):
    """A request during which the fault may have happened."""

    function: TracedSignature
    args: list[np.ndarray]  # of `function.traced.jaxpr`, with the state as JAX had it then
    case: Case
    outputs: Sequence[str]  # the wrong ones; none for a request that may have left a wrong state


class Mismatch(VerificationError):
    """`explaining_mismatches` turns this into the plain error that a user sees.

    Attributes:
      suspects: lists the requests, in their order. That is work, so it waits for the search.
      is_reduced: whether the model is in a lower precision, which may be all that is wrong with it.
    """

    suspects: Callable[[], list[Suspect]]
    is_reduced: bool

    @classmethod
    def of(cls, error: Exception, suspects: Callable[[], list[Suspect]], is_reduced: bool) -> Self:
        mismatch = cls(str(error))
        mismatch.suspects, mismatch.is_reduced = suspects, is_reduced
        return mismatch
