"""Compiling a TensorFlow function to StableHLO."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from jax.extend.mlir import hlo_to_stablehlo, ir
from jax.interpreters import mlir

# XLA's partitioner finds these functions by their names.
_SIGNIFICANT_NAME = re.compile(r"^main$|xla\.sdy\.|shmap_body")


def compile_function(fn: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> bytes | None:
    """None if XLA lacks one of the ops, or if the shape of a result depends on the data."""
    compiled = tf.function(fn, jit_compile=True, autograph=False)
    with tf.init_scope():
        try:
            # Unoptimized HLO serves every platform, and each machine has a host.
            generate = compiled.experimental_get_compiler_ir(*specs)
            proto = generate(stage="hlo_serialized", platform_name="CPU")
        except ValueError, tf.errors.OpError:
            return None
    hlo = hlo_to_stablehlo(proto)
    return None if any(size < 0 for shape in result_shapes(hlo) for size in shape) else hlo


def has_dynamic_shapes(hlo: bytes) -> bool:
    """Whether some value inside has a size that depends on the data, which XLA emulates."""
    if b"set_dimension_size" not in hlo:
        return False
    with mlir.make_ir_context():  # ops such as top_k set a size even when it is constant
        text = ir.Module.parse(hlo).operation.get_asm(large_elements_limit=1)
    return "stablehlo.bounds" in str(text)


def renumber_functions(module: ir.Module) -> None:
    """TensorFlow's names count all that the process traced, and so defeat compilation caches."""
    functions = [op for op in module.body if op.operation.name == "func.func"]
    for position, function in enumerate(functions):
        name = ir.StringAttr(function.attributes["sym_name"]).value
        if not _SIGNIFICANT_NAME.search(name):
            stable = "_".join(re.findall("[A-Za-z]+", name)) + f"__{position}__"
            ir.SymbolTable.replace_all_symbol_uses(name, stable, module.operation)
            ir.SymbolTable.set_symbol_name(function, stable)


def main_function(module: ir.Module) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def result_shapes(hlo: bytes) -> list[tuple[int, ...]]:
    with mlir.make_ir_context():
        module = ir.Module.parse(hlo)
        return [tuple(result.shape) for result in main_function(module).type.results]
