"""A proof that each row of a model's outputs depends on the same row of its inputs, and no other.

Each value gets one of the facts in `facts`. `jax_program` and `tf_graph` carry them from the
inputs to the outputs, with the rules in the files beside them. An op without a rule mixes rows.
"""
