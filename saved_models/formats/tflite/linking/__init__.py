"""Putting weights and state into the converter's file, whose functions take them as inputs.

The converter holds some forty copies of a constant, stores it anew for each layout, and stops at
2 GiB. So it sees no large weight, and these steps do what it would have done with them.
"""
