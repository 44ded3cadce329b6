"""Passes for what TFLite has as one op, or lacks."""
