"""Reading TensorFlow graphs: their nodes, and the state that those touch. Needs no JAX."""
