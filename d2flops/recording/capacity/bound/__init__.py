"""Checking that a count at capacity is an upper bound."""
