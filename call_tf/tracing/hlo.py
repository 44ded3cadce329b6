"""Compiling a TensorFlow function to StableHLO."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from jax.extend.mlir import hlo_to_stablehlo, ir
from jax.interpreters import mlir

from jax2tf._base.graphs.walk import walk
from jax2tf._base.types import Shape, Tensors

from ..types import Concrete
from .replay import replay

# XLA's partitioner finds these functions by their names.
_SIGNIFICANT_NAME = re.compile(r"^main$|xla\.sdy\.|shmap_body")
_LARGE_CONSTANT_SIZE = 4096


def compile_function(concrete: Concrete, dtypes: Sequence[np.dtype]) -> bytes | None:
    """The function, with its results cast to `dtypes`.

    None if XLA lacks one of the ops, or if the shape of a result depends on the data.
    """
    specs = list(map(tf.TensorSpec.from_tensor, concrete.inputs))
    cast = lambda results: list(map(tf.cast, results, dtypes))
    # TensorFlow never frees a graph that it has compiled, so large constants go in as arguments.
    constants = list(dict.fromkeys(filter(_is_large_constant, walk(concrete.graph))))
    if constants:

        def with_constants(*args: tf.Tensor) -> Tensors:
            given = dict(zip(constants, args[len(specs) :]))
            return cast(replay(concrete, args[: len(specs)], constants=given)[0])

        more = [tf.TensorSpec.from_tensor(op.outputs[0]) for op in constants]
        if hlo := _compile(with_constants, [*specs, *more]):
            return _bind_last(hlo, [tf.get_static_value(op.outputs[0]) for op in constants])
    # Some ops, such as tf.dynamic_stitch, compile only for constant operands.
    return _compile(lambda *args: cast(concrete(*args)), specs)


def _is_large_constant(op: tf.Operation) -> bool:
    return (
        op.type == "Const"
        and op.outputs[0].dtype != tf.string
        and (op.outputs[0].shape.num_elements() or 0) >= _LARGE_CONSTANT_SIZE
    )


def _bind_last(hlo: bytes, values: Sequence[np.ndarray]) -> bytes:
    """The module with these values in place of its last arguments."""
    with mlir.make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(hlo)
        main = main_function(module)
        block = main.body.blocks[0]
        count = len(block.arguments) - len(values)
        for value in values:
            with ir.InsertionPoint.at_block_begin(block):
                block.arguments[count].replace_all_uses_with(mlir.ir_constant(value))
            block.erase_argument(count)
        signature = ir.FunctionType.get(main.type.inputs[:count], main.type.results)
        main.attributes["function_type"] = ir.TypeAttr.get(signature)
        if "arg_attrs" in main.attributes:
            main.attributes["arg_attrs"] = ir.ArrayAttr.get(list(main.arg_attrs)[:count])
        return mlir.module_to_bytecode(module)


def _compile(fn: Callable[..., Tensors], specs: Sequence[tf.TensorSpec]) -> bytes | None:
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


def result_shapes(hlo: bytes) -> list[Shape]:
    with mlir.make_ir_context():
        module = ir.Module.parse(hlo)
        return [tuple(result.shape) for result in main_function(module).type.results]
