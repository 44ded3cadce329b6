"""Editing serialized StableHLO modules."""

import contextlib
import functools
from collections.abc import Iterator

from jax.extend import mlir as artifacts
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir


def newest_version() -> str:
    return stablehlo.get_current_version()


@contextlib.contextmanager
def opened(serialized: bytes) -> Iterator[ir.Module]:
    with mlir.make_ir_context() as context, ir.Location.unknown():
        yield artifacts.deserialize_portable_artifact(serialized, context)


def serialized(module: ir.Module, version: str, *, with_shardy: bool) -> bytes:
    return artifacts.serialize_portable_artifact(module, version, with_shardy)


def run_passes(module: ir.Module, *passes: str) -> None:
    _register_passes()
    passmanager.PassManager.parse(f"builtin.module({','.join(passes)})").run(module.operation)


@functools.cache
def _register_passes() -> None:
    stablehlo.register_stablehlo_passes()
