"""The analyses. Each folder holds one, and `pipeline.py` runs them all in the same way."""
