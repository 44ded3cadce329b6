"""Lowering: TensorFlow's HLO inside JAX's module where that is faithful, else a host call."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from jax2tf._base import embedded
from jax2tf._base.dtypes import tensor_spec
from jax2tf._base.errors import ConversionError, ShapeError
from jax2tf._base.graphs.effects import CHECKS
from jax2tf._base.graphs.random_ops import differs_in_xla
from jax2tf._base.graphs.walk import walk
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import Tensors
from jax2tf._compat.jax.primitives import (
    emit_custom_call,
    emit_host_call,
    has_symbolic_sizes,
    is_exporting,
    run_through,
)

from ..primitive import ORDERED, call_p, tangent_p
from ..state import explicit, tickets
from ..tracing.function import TfFunction, trace
from ..tracing.hlo import has_dynamic_shapes, main_function, renumber_functions
from ..tracing.results import check_declared
from ..tracing.transfer import eager_scope, to_numpy, to_tensor
from ..types import Aval, Effect


def _lower_call(
    ctx: mlir.LoweringRuleContext,
    *args: ir.Value,
    function: TfFunction,
    effect: Effect,
    graph: bool,
) -> Sequence[ir.Value]:
    if graph:
        return _graph_call(ctx, function, args, effect)
    if is_exporting(ctx):
        results = _self_contained(ctx, function, args, effect)
    elif function.needs_graph:
        if function.uses_tickets:
            run_through(ctx, tickets.run_program)
        return emit_host_call(ctx, _host_function(function, ctx.avals_out), args, effect)
    else:
        results = _embed(ctx, function, args)
    if effect == ORDERED:
        ctx.set_tokens_out(ctx.tokens_in)
    return results


def _lower_tangent(
    ctx: mlir.LoweringRuleContext, *args: ir.Value, forward: TfFunction, **_: object
) -> Sequence[ir.Value]:
    return _lower_call(ctx, *args, function=forward, effect=None, graph=False)


def _host_function(
    function: TfFunction, avals: Sequence[Aval]
) -> Callable[..., tuple[np.ndarray, ...]]:
    # XLA reuses the arguments' memory, so they are copied if a variable or Python could keep one.
    convert = tf.convert_to_tensor if function.summary.only_reads else to_tensor

    def run(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        with eager_scope():
            tensors = function.run(list(map(convert, arrays)))
        results = tuple(to_numpy(tensor, aval.dtype) for tensor, aval in zip(tensors, avals))
        if any(result.shape != aval.shape for result, aval in zip(results, avals)):
            check_declared(results, avals)
        return results

    return run


def _self_contained(
    ctx: mlir.LoweringRuleContext, function: TfFunction, args: Sequence[ir.Value], effect: Effect
) -> Sequence[ir.Value]:
    """An exported module can't call back, so it holds what XLA makes of the function.

    Variables keep their present values.
    """
    _require_faithful(function, effect)
    if function.variables and not function.written:
        function = explicit.frozen(function)
    # JAX can't fill in a module's symbolic sizes next to sizes that depend on the data.
    if function.hlo is None or (has_symbolic_sizes(ctx) and has_dynamic_shapes(function.hlo)):
        cause = "assigns to variables" if function.written else "can't be compiled by XLA"
        raise _not_exportable(function, cause)
    return _embed(ctx, function, args)


def _require_faithful(function: TfFunction, effect: Effect) -> None:
    """Refuses what XLA would compile without complaint, but not as TensorFlow runs it."""
    if function.may_overflow:
        remedy = "Cast them to 32 bits in the function, or set jax_enable_x64"
        raise _not_exportable(function, "returns 64-bit integers that may not fit in 32", remedy)
    if draws := sorted(filter(differs_in_xla, function.origin.summary.op_types)):
        raise _not_exportable(function, f"has {draws[0]}, for which XLA draws other numbers")
    if function.is_symbolic:
        raise ConversionError(
            f"call_tf: {function.name} can't be exported with symbolic shapes, because TensorFlow "
            "compiles for fixed ones only. Fix the shapes, apply the function to each row with "
            "jax.vmap, or export the program with jax2tf.convert or jax2tf.save."
        )
    for op in walk(function.origin.concrete.graph):
        if effect and op.type in (*CHECKS, "Print", "PrintV2"):
            remedy = "To export it without that op, pass has_side_effects=False to call_tf"
            raise _not_exportable(function, f"has the {op.type} op '{op.name}'", remedy)


def _not_exportable(function: TfFunction, cause: str, remedy: str = "") -> ConversionError:
    advice = f"{remedy}. Or export" if remedy else "Export"
    return ConversionError(
        f"call_tf: {function.name} {cause}, so it needs TensorFlow at run time, and jax.export "
        f"can't hold it. {advice} the program with jax2tf.convert or jax2tf.save."
    )


def _embed(
    ctx: mlir.LoweringRuleContext, function: TfFunction, args: Sequence[ir.Value]
) -> Sequence[ir.Value]:
    if not ctx.avals_out:
        return []
    assert function.hlo is not None
    module = ir.Module.parse(function.hlo)
    renumber_functions(module)
    types = main_function(module).type.results
    compiled = [aval.update(shape=tuple(t.shape)) for aval, t in zip(ctx.avals_out, types)]
    check_declared(compiled, ctx.avals_out)
    context = ctx.module_context
    name = mlir.merge_mlir_modules(context.module, "call_tf", module, context.symbol_table)
    return func.CallOp(types, ir.FlatSymbolRefAttr.get(name), args).results


def _graph_call(
    ctx: mlir.LoweringRuleContext, function: TfFunction, args: Sequence[ir.Value], effect: Effect
) -> Sequence[ir.Value]:
    """Leaves the function in the TensorFlow graph, for XlaCallModule to call."""
    functions = embedded.graph_calls()
    if functions is None:
        raise ValueError(
            "call_tf_graph=True only support exporting by jax2tf.convert currently. "
            "Leave it out to run the function under jit."
        )
    build = lambda *tensors: _with_promised_shapes(function, ctx.avals_out, tensors)
    functions.append(trace(build, list(map(tensor_spec, function.in_avals))))
    config = {
        "called_index": mlir.i64_attr(len(functions) - 1),
        "has_token_input_output": ir.BoolAttr.get(effect == ORDERED),
    }
    attributes = {"tf.backend_config": ir.DictAttr.get(config)}
    return emit_custom_call(ctx, "tf.call_tf_function", args, effect, attributes)


def _with_promised_shapes(
    function: TfFunction, avals: Sequence[Aval], args: Sequence[tf.Tensor]
) -> Tensors:
    """XLA drops assertions, but it refuses to reshape a result that has another size."""
    try:
        sizes = Sizes.solve(function.in_avals, args)
        shapes = [sizes.shape(aval.shape) for aval in avals]
    except ShapeError:  # the arguments don't tell the sizes
        results = function.emit(*args)
        if function.origin.out_shapes or all(r.shape.is_fully_defined() for r in results):
            return results
        raise ShapeError(
            f"call_tf: with call_tf_graph=True, the shapes that {function.name} returns can't be "
            "checked against those of its arguments. Declare them with output_shape_dtype."
        ) from None
    return list(map(tf.reshape, function.emit_checked(args, avals, sizes), shapes))


mlir.register_lowering(call_p, _lower_call, cacheable=False)
mlir.register_lowering(tangent_p, _lower_tangent, cacheable=False)
