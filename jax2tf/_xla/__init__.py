"""The XLA emitter: jaxprs as XlaCallModule ops, written for the TensorFlow that will read them."""

from .artifact import written_for
from .lowerings import portable_rules
from .module import Module, Shardings, refuse_jaxlib_kernels
from .region import call_region
from .target import Reader, Target, checked_platforms

__all__ = [
    "Module",
    "Reader",
    "Shardings",
    "Target",
    "call_region",
    "checked_platforms",
    "portable_rules",
    "refuse_jaxlib_kernels",
    "written_for",
]
