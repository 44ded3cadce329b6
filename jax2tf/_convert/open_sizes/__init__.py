"""Refusing Python code whose path, or success, depends on a size that is left open."""

from .branches import BranchCheck
from .failures import blame_open_sizes, expanded_or_located
from .recorder import Observed, Recorder, Trace, observe
from .search import SizeSearch

__all__ = [
    "BranchCheck",
    "Observed",
    "Recorder",
    "SizeSearch",
    "Trace",
    "blame_open_sizes",
    "expanded_or_located",
    "observe",
]
