"""Following the rows of a batch through a TensorFlow graph. `graph.follow` is the way in."""
