"""The REST side of the server: its connections, its calls and their JSON."""
