"""The `d2flops` command, and detectron2's `analyze_model.py` over the same code."""
