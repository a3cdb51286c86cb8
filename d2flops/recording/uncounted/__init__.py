"""Finds work that has no formula or that bypasses torch, so that it is never counted as 0.

`hidden_work.py` finds it in extensions, NumPy and other threads, and `hand_written.py` in layers
made of free operators.
"""
