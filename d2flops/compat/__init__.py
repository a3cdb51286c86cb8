"""Drop-in replacements for other counters, over the same recorder and formulas.

`ptflops.py`, `classy.py` and `profile_conv.py` are public. Each adds its tool's own prices to the
layer calls that `_layers.py` shows it. ptflops' prices are in `_ptflops_backends.py`.
"""
