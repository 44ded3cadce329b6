"""One TensorFlow rule for each primitive and fused op, in a file for each family.

Whoever takes `rule` or `RULES` from here finds ours registered, so a user's rule is the later one.
"""

import importlib
import pkgutil

from ..emit import RULES, Context, Declined, rule

__all__ = ["RULES", "Context", "Declined", "rule"]

# Importing a module registers its rules, so adding a family touches one file.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
