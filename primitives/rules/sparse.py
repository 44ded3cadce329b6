"""`jax.experimental.sparse`, whose primitives JAX defines by gathers and scatters."""

from typing import Any

import jax

from jax2tf._compat.jax.definitions import definition

from ..emit import Context, jax_rule


@jax_rule("bcoo_dot_general", "bcoo_dot_general_sampled", "bcoo_spdot_general", widen=None)
@jax_rule("bcoo_extract", "bcoo_fromdense", "bcoo_todense", "bcoo_transpose", widen=None)
@jax_rule("bcoo_sort_indices", "bcoo_sum_duplicates", widen=None)
@jax_rule("bcsr_dot_general", "bcsr_extract", "bcsr_fromdense", "bcsr_todense", widen=None)
def _as_jax_defines(ctx: Context, *operands: jax.Array, **params: Any) -> Any:
    assert ctx.primitive is not None
    return definition(ctx.primitive.name)(*operands, **params)
