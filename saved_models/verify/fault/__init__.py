"""Finding the first equation at which a model that failed its verification parts from JAX."""
