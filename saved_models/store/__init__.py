"""A SavedModel's folder: reading, describing and publishing it. It needs no JAX."""
