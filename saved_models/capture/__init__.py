"""The user's model as one pure jaxpr, with names for its weights, inputs and outputs."""
