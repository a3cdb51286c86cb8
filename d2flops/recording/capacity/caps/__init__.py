"""Follows "caps", the limits that a model puts on how many elements a mask can select.

Without them, the mask of a top-k would select everything. `facts.py` stores what is known of each
tensor, and `masks.py`, `thresholds.py`, `samplers.py` and `columns.py` each infer such facts for
one idiom. `open_filters.py` finds the filters that have no cap.
"""
