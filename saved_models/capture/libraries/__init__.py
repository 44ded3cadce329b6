"""One file for each model library, named after its module, that implements `library.Library`."""
