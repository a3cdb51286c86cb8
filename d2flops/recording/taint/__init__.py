"""Follows which tensors were computed from the pixels ("tainted"), and which from the weights.

`pixels.py` says which inputs start out tainted, and `table.py` holds the taints, which the executor
passes from operands to results. `decisions.py` notes when a tainted value first sets a shape or a
branch, which a mere check for NaN does not. `weights.py` follows the weights.
"""
