"""`backend="fastest"`: timing each engine at each declared shape, and keeping the winners."""
