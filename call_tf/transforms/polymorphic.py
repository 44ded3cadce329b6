"""StableHLO for symbolic shapes, which TensorFlow's compiler can't produce.

The function is compiled at several sizes. If the modules differ only in sizes, and each of those
fits a polynomial, one of them is copied into the program with the polynomials put in. Samples
can't see a change at some other size, so a graph that could have one is refused first.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax2tf._base.errors import ConversionError
from jax2tf._compat.jax import primitives as emit

from ..tracing.function import TfFunction
from .hlo import has_dynamic_shapes, main_function
from .samples import Samples
from .size_flow import irregular_use

type Ops = Sequence[Any]  # one operation, as it is in each of the modules


def lower_polymorphic(ctx: Any, function: TfFunction, args: Sequence[ir.Value]) -> list[ir.Value]:
    # At size 1 the compiler drops broadcasts, but the general program is right there too.
    samples, found = Samples.take(function, lambda sized: sized.hlo, smallest=2)
    copier = _Copier(ctx, function, samples)
    if op := irregular_use(function.origin.concrete.graph):
        raise copier.refusal(f"its {op.type} op '{op.name}' may act differently at some sizes")
    if not found or any(map(has_dynamic_shapes, found)):
        raise copier.refusal("XLA can't compile it")
    modules = [ir.Module.parse(hlo) for hlo in found]
    for module in modules:
        passmanager.PassManager.parse("builtin.module(inline{default-pipeline=})").run(
            module.operation
        )
    return copier.block([main_function(module).body.blocks[0] for module in modules], args)


class _Copier:
    def __init__(self, ctx: Any, function: TfFunction, samples: Samples) -> None:
        self._ctx = ctx
        self._name = function.name
        self._samples = samples
        self._copies: dict[ir.Value, ir.Value] = {}

    def refusal(self, why: str) -> ConversionError:
        return ConversionError(
            f"call_tf: {self._name} can't be exported with symbolic shapes, because {why}. Export "
            "it for fixed shapes, apply it to each row with jax.vmap, or use jax2tf.convert."
        )

    def block(self, blocks: Sequence[ir.Block], args: Sequence[ir.Value]) -> list[ir.Value]:
        """Copies the operations up to the terminator, and returns what that returns."""
        self._copies.update(zip(blocks[0].arguments, args))
        bodies = [[op.operation for op in block.operations] for block in blocks]
        if len({tuple(op.name for op in body) for body in bodies}) > 1:
            raise self.refusal("TensorFlow compiles it differently for different sizes")
        for ops in list(zip(*bodies))[:-1]:
            self._copies.update(zip(ops[0].results, self._operation(ops)))
        return [self._copies[value] for value in bodies[0][-1].operands]

    def _operation(self, ops: Ops) -> Sequence[ir.Value]:
        op = ops[0]
        operands = [self._copies[value] for value in op.operands]
        attributes = {name: op.attributes[name] for name in op.attributes}
        varying = any(other.attributes[k] != v for other in ops for k, v in attributes.items())
        types: list[Any] = [self._type(values) for values in zip(*(other.results for other in ops))]
        if op.name in _SIZED and (varying or not types[0].has_static_shape):
            return [_SIZED[op.name](self, ops, *operands)]
        if varying:
            raise self.refusal(f"the attributes of its {op.name} depend on the sizes")
        copy = ir.Operation.create(op.name, types, operands, attributes, regions=len(op.regions))
        for index, region in enumerate(copy.regions):
            blocks = [other.regions[index].blocks[0] for other in ops]
            arguments = zip(*(block.arguments for block in blocks))
            block = region.blocks.append(*map(self._type, arguments))
            with ir.InsertionPoint(block):
                stablehlo.return_(self.block(blocks, list(block.arguments)))
        return list(copy.results)

    def _fit(self, rows: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        dims = self._samples.fit_shape(rows)
        if dims is None:
            raise self.refusal("it uses a size that is no polynomial in those of its arguments")
        return dims

    def _type(self, values: Sequence[ir.Value]) -> ir.Type:
        if len({value.type for value in values}) == 1:
            return values[0].type
        dynamic = ir.ShapedType.get_dynamic_size()
        dims = self._fit([value.type.shape for value in values])
        shape = [dynamic if jax.export.is_symbolic_dim(dim) else dim for dim in dims]
        return ir.RankedTensorType.get(shape, values[0].type.element_type)

    def _aval(self, ops: Ops) -> Any:
        dtype = _dtype(ops[0].result.type.element_type)
        return jax.core.ShapedArray(self._fit([op.result.type.shape for op in ops]), dtype)

    def _sizes(self, ops: Ops, name: str) -> tuple[Any, ...]:
        return self._fit([list(op.attributes[name]) for op in ops])

    def broadcast(self, ops: Ops, operand: ir.Value) -> ir.Value:
        dims = self._sizes(ops, "broadcast_dimensions")
        return emit.broadcast_in_dim(self._ctx, operand, self._aval(ops), broadcast_dimensions=dims)

    def reshape(self, ops: Ops, operand: ir.Value) -> ir.Value:
        return emit.reshape(self._ctx, operand, self._aval(ops))

    def iota(self, ops: Ops) -> ir.Value:
        dimension = ops[0].attributes["iota_dimension"].value
        return emit.iota(self._ctx, self._aval(ops), dimension=dimension)

    def slice(self, ops: Ops, operand: ir.Value) -> ir.Value:
        bounds = {k: self._sizes(ops, k) for k in ("start_indices", "limit_indices", "strides")}
        return emit.slice_op(self._ctx, operand, self._aval(ops), **bounds)

    def dynamic_slice(self, ops: Ops, operand: ir.Value, *starts: ir.Value) -> ir.Value:
        index = jax.core.ShapedArray((), _dtype(starts[0].type.element_type))
        source = jax.core.ShapedArray(
            self._fit([op.operands[0].type.shape for op in ops]), self._aval(ops).dtype
        )
        ctx = self._ctx.replace(avals_in=[source, *[index] * len(starts)])
        return emit.dynamic_slice(ctx, self._aval(ops), operand, start_indices=starts)

    def pad(self, ops: Ops, operand: ir.Value, value: ir.Value) -> ir.Value:
        names = ("edge_padding_low", "edge_padding_high", "interior_padding")
        amounts = [self._sizes(ops, name) for name in names]
        return emit.pad(self._ctx, self._aval(ops), operand, value, *amounts)

    def constant(self, ops: Ops) -> ir.Value:
        """A size used as a number, as in a mean, or one value that fills a symbolic shape."""
        aval = self._aval(ops)
        attributes: list[Any] = [ir.DenseElementsAttr(op.attributes["value"]) for op in ops]
        if all(attribute.is_splat for attribute in attributes):
            splats = [attribute.get_splat_value() for attribute in attributes]
            if len(set(splats)) == 1:
                scalar_type = ir.RankedTensorType.get([], ops[0].result.type.element_type)
                scalar = stablehlo.constant(ir.DenseElementsAttr.get_splat(scalar_type, splats[0]))
            else:
                scalar = self._number([splat.value for splat in splats], aval.dtype)
            return emit.broadcast_in_dim(self._ctx, scalar, aval, broadcast_dimensions=())
        arrays = [np.array(attribute).ravel() for attribute in attributes]
        if all(np.array_equal(array, np.arange(array.size)) for array in arrays):
            (size,) = self._fit([array.shape for array in arrays])
            flat = emit.iota(self._ctx, aval.update(shape=(size,)), dimension=0)
        elif len({array.size for array in arrays}) == 1:
            one = aval.update(shape=(1,))
            numbers = [
                self._number([v.item() for v in column], aval.dtype) for column in zip(*arrays)
            ]
            flat = stablehlo.concatenate([emit.reshape(self._ctx, n, one) for n in numbers], 0)
        else:
            raise self.refusal("it holds a constant that depends on the sizes")
        return emit.reshape(self._ctx, flat, aval)

    def _number(self, values: Sequence[Any], dtype: Any) -> ir.Value:
        if len(set(values)) == 1:
            return mlir.ir_constant(np.array(values[0], dtype))
        scalar_type = ir.RankedTensorType.get([], mlir.dtype_to_ir_type(np.dtype(dtype)))
        size = self._samples.fit(values)
        if size is not None:
            return stablehlo.convert(scalar_type, emit.size_values(self._ctx, (size,))[0])
        # The gradient of a mean multiplies by the reciprocal of a size.
        inverses = [round(1 / value) if value else 0 for value in values]
        if not np.allclose(np.multiply(values, inverses), 1, rtol=1e-6):
            raise self.refusal("it holds a constant that depends on the sizes")
        (size,) = self._fit([[inverse] for inverse in inverses])
        divisor = stablehlo.convert(scalar_type, emit.size_values(self._ctx, (size,))[0])
        return stablehlo.divide(mlir.ir_constant(np.ones((), dtype)), divisor)


# The operations that spell out sizes, and so have a separate dynamic form.
_SIZED: dict[str, Callable[..., ir.Value]] = {
    "stablehlo.broadcast_in_dim": _Copier.broadcast,
    "stablehlo.constant": _Copier.constant,
    "stablehlo.dynamic_slice": _Copier.dynamic_slice,
    "stablehlo.iota": _Copier.iota,
    "stablehlo.pad": _Copier.pad,
    "stablehlo.reshape": _Copier.reshape,
    "stablehlo.slice": _Copier.slice,
}
_DTYPES = [np.dtype(code) for code in "?bBhHiIqQefdFD"] + [np.dtype(jax.dtypes.bfloat16)]


def _dtype(element_type: ir.Type) -> np.dtype:
    return next(dtype for dtype in _DTYPES if mlir.dtype_to_ir_type(dtype) == element_type)
