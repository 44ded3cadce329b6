"""Convert JAX to TensorFlow, call TensorFlow from JAX, and serve the result."""

import lazy_loader

# The names in __init__.pyi load on first use, so that `jax2tf --help` does not wait for JAX and
# TensorFlow, and the server never imports JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
