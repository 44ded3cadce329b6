"""The embedded server, which speaks TF Serving's protocol. Nothing here imports JAX.

A request goes from `rest` or `rpc`, through `service`, to a `servable` that `models` keeps loaded.
The servable checks it and hands it to an engine of `runtime`.
"""
