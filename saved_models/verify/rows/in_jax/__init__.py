"""Following the rows of a batch through a JAX program. `program.follow` is the way in."""
