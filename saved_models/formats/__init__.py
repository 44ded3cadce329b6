"""Writing a captured model for each runtime."""
