"""Estimating the time on a GPU from the kernels of a run. It needs no torch, and no GPU.

`kernels.py` has what a run yields, `cards.py` the constants of each GPU, and `timeline.py` prices
the first with the second. docs/gpu-time.md states the conventions.
"""
