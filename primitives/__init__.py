"""One TensorFlow rule for each JAX primitive. Register your own with `rule`."""

from . import rules  # noqa: F401 (it registers them)
from .emit.context import Context, Declined
from .emit.registry import rule

__all__ = ["Context", "Declined", "rule"]
