"""Checks that a count at capacity is an upper bound, by "trials": runs with other made-up values.

`recorder.py` makes the runs, `trials.py` lists the values to try, and `check.py` judges them.
"""
