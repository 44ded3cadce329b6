"""The private parts of JAX that we use."""
