"""Rewrites a serialized module so that a given TensorFlow can read and run it."""

import functools
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir

from .._base.errors import ConversionError
from .._compat.jax import stablehlo
from .repairs import allow_empty_gather, propagate_nans
from .target import READERS, Reader, dotted, parsed

_POSITIVE_SIZE = re.compile(r"Expected value >= 1 for dimension variable '(\w+)'")
# Kernels that live in jaxlib, which TensorFlow does not link.
_JAXLIB_KERNEL = re.compile(r"(lapack|blas|cpu|cu|cusolver|cusparse|hip|hipsolver)_\w+")
_SHARDY_IDENTITIES = ("sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier")


class Artifact(NamedTuple):
    module: bytes
    jaxlib_kernels: list[str]


def written_for(
    reader: Reader, serialized: bytes, may_be_zero: Collection[str] = (), *, on_cpu: bool = False
) -> Artifact:
    """The module without source paths, in a form that `reader` runs.

    The dimension variables in `may_be_zero` lose JAX's assertion that they are positive. `on_cpu`
    makes up for the settings that TensorFlow compiles with there.
    """
    rewritten = functools.partial(_rewritten, serialized, may_be_zero, on_cpu)
    try:
        return rewritten(reader)
    except _Unreadable as error:
        feature = str(error)
    advice = "Rewrite the program without it"
    for newer in READERS:
        if newer > reader:
            try:
                rewritten(newer)
            except _Unreadable:
                continue
            advice = f'It needs min_tf_version="{newer.name}" or newer'
            break
    raise ConversionError(f"TensorFlow {reader.name} cannot run {feature}. {advice}.")


class _Unreadable(Exception):
    """Names what a reader lacks."""


def _rewritten(
    serialized: bytes, may_be_zero: Collection[str], on_cpu: bool, reader: Reader
) -> Artifact:
    version = dotted(min(reader.stablehlo, parsed(stablehlo.newest_version())))
    with stablehlo.opened(serialized) as module:
        uses_shardy = False
        kernels = set()
        if on_cpu:
            for op in _operations(module):
                propagate_nans(op)
        if may_be_zero:
            for op in _operations(module):
                allow_empty_gather(op)
        for op in _operations(module):
            _drop_source_paths(op)
            if not reader.reads_accuracy_hints and "result_accuracy" in op.attributes:
                del op.attributes["result_accuracy"]
            if op.name == "stablehlo.custom_call":
                target = op.attributes["call_target_name"].value
                if target == "shape_assertion":
                    match = _POSITIVE_SIZE.search(op.attributes["error_message"].value)
                    if match and match[1] in may_be_zero:
                        op.erase()
                elif _JAXLIB_KERNEL.fullmatch(target):
                    kernels.add(target)
            elif not reader.reads_shardy:
                _drop_shardy(op)
            elif op.name.startswith("sdy."):
                uses_shardy = True
        if reader.op_version < 9 and _takes_tokens(module):
            raise _Unreadable("a module with ordered effects")
        passes = [f"stablehlo-compatibility-expander{{target={version}}}"]
        if not reader.reads_composites:
            passes.insert(0, "func.func(stablehlo-legalize-composite-to-call)")
        try:
            stablehlo.run_passes(module, *passes)
            result = stablehlo.serialized(module, version, with_shardy=uses_shardy)
        except (ir.MLIRError, jax.errors.JaxRuntimeError) as error:
            raise _Unreadable(_culprit(str(error))) from None
    return Artifact(result, sorted(kernels))


def _operations(module: ir.Module) -> list[Any]:
    found = []

    def visit(op: Any) -> Any:
        found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _drop_source_paths(op: Any) -> None:
    """Keeps the name scopes, which profilers show, and drops the author's files and lines."""

    def name_of(location: Any) -> Any:
        if isinstance(location, ir.CallSiteLoc):
            return name_of(location.callee)
        if not isinstance(location, ir.NameLoc):
            return ir.Location.unknown()
        child = location.child_loc
        inner = name_of(child) if isinstance(child, ir.NameLoc) else None
        return ir.Location.name(location.name_str, inner)

    op.location = name_of(op.location)
    for region in op.regions:
        for block in region:
            for argument in block.arguments:
                argument.set_location(name_of(argument.location))


def _drop_shardy(op: Any) -> None:
    """Removes annotations that do not change values."""
    if op.name in _SHARDY_IDENTITIES:
        op.result.replace_all_uses_with(op.operands[0])
        op.erase()
    elif op.name in ("sdy.mesh", "sdy.sharding_group"):
        op.erase()
    elif op.name.startswith("sdy."):
        raise _Unreadable("a shard_map that was lowered for several devices")
    else:
        if "sdy.sharding" in op.attributes:
            del op.attributes["sdy.sharding"]
        for key in ("arg_attrs", "res_attrs"):
            if key in op.attributes:
                op.attributes[key] = ir.ArrayAttr.get(
                    [
                        ir.DictAttr.get({a.name: a.attr for a in entry if a.name != "sdy.sharding"})
                        for entry in op.attributes[key]
                    ]
                )


def _takes_tokens(module: ir.Module) -> bool:
    main = ir.SymbolTable(module.operation)["main"]
    return "!stablehlo.token" in str(main.attributes["function_type"])


def _culprit(diagnostic: str) -> str:
    """The op that StableHLO failed to write, from its error message."""
    if match := re.search(r"operation '\w+\.(?:dynamic_)?(\w+?)(?:_v\d+)?'", diagnostic):
        return f"this program's '{match[1]}' op"
    return f"this program ({diagnostic.splitlines()[0]:.200})"
