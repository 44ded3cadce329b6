"""Models that take text, with their tokenizers in the graph. They need the `text` extra."""
