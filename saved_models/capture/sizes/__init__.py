"""Tracing with sizes left open, without assuming anything about them."""
