"""A jaxpr as a graph that passes can read and edit. It knows no TensorFlow."""
