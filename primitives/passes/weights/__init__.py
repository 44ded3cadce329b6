"""Passes that move work into frozen weights, or store those in another form."""
