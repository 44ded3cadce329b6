"""Holding a written model to what the user's function answers."""
