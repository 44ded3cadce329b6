"""Primitives that guide JAX's compiler or check a condition, and compute nothing themselves."""

from typing import Any

import tensorflow as tf
from jax.extend import core

from ..emit import Context, Declined, one_to_one, rule
from ..emit.tensors import apart


@rule("copy", "name", "stage", "stop_gradient", "xla_metadata_value")
@rule("device_put", "reshard", "sharding_constraint")
@rule("preduced", "pvary", "reduced_vary_cast", "vary_unreduced_cast")
@rule("layout_constraint", "relayout", "with_memory_space_constraint")
@rule("random_clone", "random_unwrap", "random_wrap", "from_edtype", "to_edtype")
def _identity(ctx: Context, *operands: tf.Tensor, **params: Any) -> list[tf.Tensor]:
    return list(operands)


@rule("optimization_barrier")
def _barrier(ctx: Context, *operands: tf.Tensor) -> list[tf.Tensor]:
    return list(map(apart, operands))


one_to_one({"tie": lambda anchor, x: x})


@rule("dce_sink", "inspect_sharding")
def _nothing(ctx: Context, *operands: tf.Tensor, **params: Any) -> list[tf.Tensor]:
    return []


@rule("linear_call")
def _linear_call(
    ctx: Context, *operands: tf.Tensor, callee: core.Jaxpr, **params: Any
) -> list[tf.Tensor]:
    return ctx.call(callee, *operands)


@rule("custom_partitioning")
def _partitioned(
    ctx: Context, *operands: tf.Tensor, call: core.Jaxpr, **params: Any
) -> list[tf.Tensor]:
    return ctx.call(call, *operands)


@rule("check")
def _check(ctx: Context, *operands: tf.Tensor, debug: bool, err_tree: object) -> list[tf.Tensor]:
    if not debug:  # a debug check does nothing outside checkify
        raise Declined("a rule cannot hold a checkify.check; use tf.debugging.Assert in it")
    return []


@rule("shape_assertion")
def _assert_shape(
    ctx: Context, holds: tf.Tensor, *sizes: tf.Tensor, error_message: str
) -> list[tf.Tensor]:
    tf.debugging.Assert(holds, [error_message, *sizes])
    return []
