"""Finding the parameters that do not train."""
