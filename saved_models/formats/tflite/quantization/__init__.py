"""Rewriting a float TFLite file with narrower weights and arithmetic.

`network` finds the weights and layers, `calibration` measures their ranges, `search` tries
parts of the model to choose a `plan`, and `rewriting` makes the file that a plan describes.
"""
