"""More calls to check a model with state on, since only a later call shows what one has stored."""

import numpy as np

from ...store.records import Case
from ...verify import compare
from ...verify.deadline import Deadline
from ...verify.reference import Reference
from ..model_file import ModelFile

_ROUNDS = 2


def with_further_calls(file: ModelFile) -> Reference:
    """The examples, and then each signature in turn, while JAX's answers are still numbers.

    The user has not promised that the model lasts so long: its cache may be full by then.
    """
    reference = file.reference
    given = [(f, request) for f in file.functions for request in reference.requests(f)]
    requests = given + [(f, reference.requests(f)[0]) for f in file.functions] * _ROUNDS
    try:
        longer = reference.on(requests, Deadline())
        cases = longer.cases()
        lost = {(c.signature, name) for c in cases[: len(given)] for name in _not_finite(c)}
        for index, case in enumerate(cases):
            if any((case.signature, name) not in lost for name in _not_finite(case)):
                return reference.on(requests[:index], Deadline())
    except TimeoutError:
        return reference
    return longer


def _not_finite(case: Case) -> list[str]:
    return [
        name
        for name, array in case.expected.items()
        if compare.is_inexact(array.dtype) and not np.isfinite(array).all()
    ]
