"""From a jaxpr to plain TensorFlow ops. Register the rule for your own primitive with `rule`.

`program.py` joins the folders: `ir` holds the graph, `passes` rewrite it, and `emit` turns each of
its nodes into ops by one of the `rules`.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .rules import Context, Declined, rule

__all__ = ["Context", "Declined", "rule"]


def __getattr__(name: str) -> object:
    # The names load on first use, so that `ir` and `passes` import without TensorFlow.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.rules"), name)
