"""Refusing Python code whose path depends on a size that is left open."""

from .branches import BranchCheck
from .recorder import Observed, Recorder, Trace, observe
from .search import SizeSearch

__all__ = ["BranchCheck", "Observed", "Recorder", "SizeSearch", "Trace", "observe"]
