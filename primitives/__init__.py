"""From a jaxpr to plain TensorFlow ops. Register the rule for your own primitive with `rule`.

`program.py` joins the folders: `standalone` frees a jaxpr from Python, `ir` holds it as a graph,
`passes` rewrite that, and `emit` turns each of its nodes into ops by one of the `rules`.
"""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from .rules import Context, Declined, rule

__all__ = ["Context", "Declined", "rule"]

# The names load on first use, so that `ir` and `passes` import without TensorFlow.
__getattr__, __dir__, _ = lazy_loader.attach(__name__, submod_attrs={"rules": __all__})
