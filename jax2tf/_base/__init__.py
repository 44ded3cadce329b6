"""What every other package builds on: errors, types, shapes and jaxprs."""
