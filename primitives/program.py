"""A jaxpr, optimised for one runtime and ready to be emitted."""

from .emit.interpreter import Program
from .passes.weights.precompute import Weight

__all__ = ["Program", "Weight"]
