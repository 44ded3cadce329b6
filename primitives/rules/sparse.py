"""`jax.experimental.sparse`, whose primitives JAX defines by gathers and scatters."""

from ..emit import defined_by_jax

defined_by_jax(
    *("bcoo_dot_general", "bcoo_dot_general_sampled", "bcoo_spdot_general"),
    *("bcoo_extract", "bcoo_fromdense", "bcoo_todense", "bcoo_transpose"),
    *("bcoo_sort_indices", "bcoo_sum_duplicates"),
    *("bcsr_dot_general", "bcsr_extract", "bcsr_fromdense", "bcsr_todense"),
)
