"""Writing a captured model for each runtime.

A format that is one file needs a function that makes its bytes, and an engine in `runtime` that
runs them. `model_file` does the rest, and `iree` is a short one to follow.
"""
