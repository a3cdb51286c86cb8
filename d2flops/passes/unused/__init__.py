"""The pass that finds the parameters which never train, and says why."""
