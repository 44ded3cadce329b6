"""The import rules that import-linter, which sees only whole libraries, cannot hold."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCES = sorted(
    path.relative_to(ROOT)
    for folder in ("jax2tf", "primitives", "call_tf", "saved_models")
    for path in (ROOT / folder).glob("**/*.py")
    if path == path.resolve()
)


def imports(path):
    for node in ast.walk(ast.parse((ROOT / path).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def importers_of(pattern):
    return {path for path in SOURCES for name in imports(path) if re.match(pattern, name)}


def test_private_imports_stay_in_the_compatibility_module():
    private = r"(jax|jaxlib|flax|keras)\.(\w+\.)*(_|src\b)|tensorflow\.(python|compiler)\b"
    assert {path.parts[:2] for path in importers_of(private)} == {("jax2tf", "_compat")}


def test_nothing_imports_upstream():
    assert len(SOURCES) > 100
    assert not importers_of(r"jax\.experimental\.jax2tf")


def test_no_package_imports_a_private_name_of_another():
    assert not importers_of(r"jax2tf\.\w+\.(\w+\.)*_")
