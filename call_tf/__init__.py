"""TensorFlow functions as a JAX primitive, and TensorFlow models as pure JAX models.

`api` traces the user's function into a `TfFunction`, and `primitive` binds it. Every
transformation derives another `TfFunction`: `state` makes variables and randomness explicit, and
`transforms` differentiates it, vectorizes it, and embeds it as HLO or calls it on the host.
"""

from .api import call_tf
from .model import TfModel, declared_arguments, fit_input, from_tf, make_model, with_fitted_inputs
from .transforms import autodiff, batching, lowering  # noqa: F401 (they register rules)

__all__ = [
    "TfModel",
    "call_tf",
    "declared_arguments",
    "fit_input",
    "from_tf",
    "make_model",
    "with_fitted_inputs",
]
