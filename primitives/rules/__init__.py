"""One TensorFlow rule for each primitive, in a file for each family."""

import importlib
import pkgutil

# Importing a module registers its rules, so adding a family touches one file.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
