"""Finds work that has no formula or that bypasses torch, so that it is never counted as 0.

`hidden_work.py` finds it in extensions, NumPy and other threads, with the help of `watches.py`.
`hand_written.py` finds layers made of free operators. `hidden_filters.py` judges hidden results.
"""
