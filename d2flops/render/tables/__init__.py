"""From a result to a `Document`: its tables, warnings and method, in no particular format."""
