"""Counting from inside a trainer, without changing its run."""
