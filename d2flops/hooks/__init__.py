"""Trainer hooks that log a model's cost when training starts, and do not affect the training."""
