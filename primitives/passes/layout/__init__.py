"""Passes that choose the order of axes, and remove the moves between layouts."""
