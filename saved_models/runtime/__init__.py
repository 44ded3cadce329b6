"""Running a written model, with one `Engine` for each runtime. Nothing here imports JAX."""
