"""Writes the manual's table of rules from the registry: python -m tests.support.coverage"""

import pathlib
import pkgutil
import re
import runpy
from unittest import mock

from jax2tf._base.jaxprs import CALLS
from jax2tf.primitives import rules

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "plain-ops.md"


def rules_by_family():
    """The names that each file registers, found by running it on an empty registry."""
    families = {}
    for module in pkgutil.iter_modules(rules.__path__):
        with mock.patch.dict(rules.RULES, clear=True):
            path = pathlib.Path(rules.__path__[0], f"{module.name}.py")
            runpy.run_path(str(path), run_name=f"{rules.__name__}.{module.name}_again")
            families[module.name.replace("_", " ")] = set(rules.RULES)
    return families


def table():
    families = {"inlined": CALLS} | rules_by_family()
    rows = [
        f"| {family} | {', '.join(f'`{name}`' for name in sorted(names))} |\n"
        for family, names in sorted(families.items())
        if not family.startswith("fused")  # no jaxpr holds those
    ]
    return "".join(["| Family | Primitives |\n|---|---|\n", *rows])


def updated(page):
    return re.sub(r"(?m)^\| Family \| Primitives \|\n(\|.*\n)*", lambda _: table(), page)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
