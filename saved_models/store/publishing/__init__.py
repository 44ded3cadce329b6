"""Replacing a model in one step, without touching the files that the user put beside it."""
