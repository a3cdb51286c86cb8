"""From a model, data and settings to a `Plan`: the samples to run, and the mode to run them in."""
