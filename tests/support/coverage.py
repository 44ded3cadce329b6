"""Writes the manual's table of rules from the registry: python -m tests.support.coverage"""

import collections
import pathlib
import re

from jax2tf._portable import COLLECTIVES, LINALG
from jax2tf.primitives.emit.registry import RULES
from jax2tf.primitives.ir.graph import CALLS

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "plain-ops.md"


def table():
    tables = {"inlined": CALLS, "linalg": LINALG, "collectives": COLLECTIVES}
    families = collections.defaultdict(set, {name: set(table) for name, table in tables.items()})
    for name, found in RULES.items():
        module = getattr(found.function, "func", found.function).__module__
        package, _, family = module.rpartition(".")
        # Users' rules are left out, and so are our internal nodes, which no jaxpr holds.
        if package == "jax2tf.primitives.rules" and "." not in name:
            families[family.replace("_", " ")].add(name)
    rows = [
        f"| {family} | {', '.join(f'`{name}`' for name in sorted(names))} |\n"
        for family, names in sorted(families.items())
    ]
    return "".join(["| Family | Primitives |\n|---|---|\n", *rows])


def updated(page):
    return re.sub(r"(?m)^\| Family \| Primitives \|\n(\|.*\n)*", lambda _: table(), page)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
