"""What JAX's transformations make of a call: derivatives, batches and compiled code."""
