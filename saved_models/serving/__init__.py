"""The embedded server, which speaks TF Serving's protocol. Nothing here imports JAX.

A request goes from `rest` or `rpc`, through `service`, to a `servable` that `models` keeps loaded.
One of its endpoints checks the request and hands it to an engine of `runtime`.
"""
