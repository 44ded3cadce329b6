"""Writing the graph and the weights of a SavedModel."""
