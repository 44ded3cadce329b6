"""TensorFlow functions as a JAX primitive.

`_call` traces the user's function into a `TfFunction`, and `_primitive` binds it. Every
transformation derives another `TfFunction`: `_state` makes variables and randomness explicit,
`_derivatives` differentiates, `_batching` vectorizes. `_lowering` embeds the result as HLO, or
calls it on the host.
"""

from .api import call_tf
from .transforms import (
    autodiff,  # noqa: F401 (they register rules)
    batching,  # noqa: F401 (they register rules)
    lowering,  # noqa: F401 (they register rules)
)

__all__ = ["call_tf"]
