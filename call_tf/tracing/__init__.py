"""The user's TensorFlow function as a graph of flat arguments, and running it."""
