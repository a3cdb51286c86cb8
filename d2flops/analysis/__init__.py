"""The analyses: cost of one input or of a dataset, and unused parameters."""
