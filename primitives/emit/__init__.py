"""Turning the graph into TensorFlow ops: the interpreter, and what rules are written with."""
