"""The gRPC side of the server: its listener, the reading of messages, and its calls."""
