"""From what a user types to what can be run: a name to a model, a path to images."""
