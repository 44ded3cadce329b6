"""Freeing a jaxpr from the Python process that traced it, for both back ends.

`definitions.py` opens other libraries' primitives and drops prints. `failures.py` then turns the
checks that `recognize.py` finds into extra results, which `assertions.py` raises in TensorFlow.
"""

import os
from typing import NamedTuple

from jax.extend import core

from jax2tf._base.jaxprs import equations
from jax2tf._compat.jax.exports import weakref_lru_cache
from jax2tf._compat.jax.high_level import without_dead_code

from ..rules import RULES
from .assertions import Checks
from .definitions import Opener
from .failures import with_failures
from .recognize import is_check

__all__ = ["Checks", "Standalone", "standalone"]


class Standalone(NamedTuple):
    """A program that needs Python only for the user's own callbacks.

    Attributes:
        jaxpr: It returns the original results, and then the state of `checks`.
        opened: The same program while its checks are still equations.
        omitted_prints: The source line of each.
        is_equivalent: Whether it differs from the original only as JAX's lowering does.
    """

    jaxpr: core.Jaxpr
    opened: core.Jaxpr
    checks: Checks = Checks()
    omitted_prints: tuple[str, ...] = ()
    is_equivalent: bool = True

    @property
    def warnings(self) -> list[str]:
        """For a model to store, so they name a file without the author's folders."""
        lines = map(os.path.basename, self.omitted_prints)
        return [f"the debugging call at {line} is left out, as it needs Python." for line in lines]


def standalone(jaxpr: core.Jaxpr, *, prints: bool = False) -> Standalone:
    """The result has no custom derivatives, so take those first. `prints` keeps the prints."""
    return _rewritten(jaxpr, prints, frozenset(RULES)) or Standalone(jaxpr, jaxpr)


@weakref_lru_cache(maxsize=64)
def _rewritten(jaxpr: core.Jaxpr, prints: bool, ruled: frozenset[str]) -> Standalone | None:
    """None if nothing changes, since an entry that held its own key would never be freed."""
    opener = Opener(ruled, prints=prints)
    opened = opener.open(jaxpr)
    omitted = tuple(dict.fromkeys(opener.omitted_prints))
    if not any(map(is_check, equations(opened))):
        if opened is jaxpr:
            return None
        return Standalone(opened, opened, Checks(), omitted, is_equivalent=not omitted)
    # Equinox promises that a check is dropped with the value that it guards.
    opened = without_dead_code(opened)
    threaded, checks = with_failures(opened)
    return Standalone(threaded, opened, checks, omitted, is_equivalent=False)
