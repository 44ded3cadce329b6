"""What XLA's CPU compiler does badly, respelled so that it does it well.

Each pattern leaves a node of its own, whose parameter `fn` is the JAX function that XLA gets.
"""
