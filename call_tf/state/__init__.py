"""Variables, random numbers and the results of Python code, as values that JAX can pass around."""
