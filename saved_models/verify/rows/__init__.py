"""A proof that each row of a model's outputs depends on the same row of its inputs, and no other.

Each value gets one of the facts in `facts`. `in_jax` and `in_tf` carry them from the inputs to
the outputs, and `proof` joins the two. An op without a rule mixes rows.
"""
