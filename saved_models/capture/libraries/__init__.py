"""How each model library keeps its weights and is called, one file for each."""
