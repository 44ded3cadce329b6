"""The private parts of TensorFlow that we use."""
