"""Passes that take work out of a loop's body."""
