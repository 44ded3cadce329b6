"""Rewrites that make a graph faster, and the order in which they run. They know no TensorFlow."""
