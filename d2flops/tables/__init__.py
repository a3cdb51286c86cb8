"""Counting several models: comparisons, sweeps, and the table files of `d2flops table`."""
