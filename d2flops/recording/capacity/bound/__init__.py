"""Checks that a count at capacity is an upper bound, by "trials": runs with other made-up values.

`recorder.py` makes the runs. `check.py` chooses the values to try, and judges what they cost.
"""
