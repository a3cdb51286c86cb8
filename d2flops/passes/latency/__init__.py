"""The latency pass: the time that the real model takes, and each of its modules."""
