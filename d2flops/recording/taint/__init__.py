"""Tracking which tensors were computed from the input's pixels, and which from the weights."""
