"""`shard_map`, `pmap` and their collectives, on one device."""

import functools
from typing import Any

import tensorflow as tf

from jax2tf._portable import COLLECTIVES
from jax2tf._portable.devices import on_one_device

from ..emit import Context, register_forms, rule

register_forms(COLLECTIVES, widen=None)


@rule("shard_map")
def _shard_map(ctx: Context, *operands: tf.Tensor, **params: Any) -> list[tf.Tensor]:
    """For a mesh of several devices. The body of any other was inlined."""
    return ctx.lower(functools.partial(on_one_device, **params), *operands)
