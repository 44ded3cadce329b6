"""Passes that recognize a layer, however it is written."""
