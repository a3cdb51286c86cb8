"""Capacity mode: finds the most that a model can cost, without computing on the pixels.

A tensor computed from the pixels is "unknown": it has a shape, and no values (`unknowns.py`, with
`shapes.py` and `placeholders.py`). All others are "real". `executor.py` chooses how each call runs.
A "filter", such as `x[mask]` or NMS, keeps every element (`filters.py`), unless a "cap" such as a
top-k limits it (`caps/`). Python code that reads an unknown value gets a made-up one, a "guess"
(`guesses.py`). `bound/` is the way in: it runs the model, and then tries other guesses.
"""
