"""Passes that run a layer as two halves side by side, on TensorFlow's own executor."""
