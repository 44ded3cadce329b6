"""What JAX's transformations make of a call: shapes, derivatives, batches and compiled code."""
