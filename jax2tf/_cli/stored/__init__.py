"""Reading the weights and examples that `export` is given as files. Nothing is ever unpickled."""
