"""Sharing samples among processes: forked workers, `torch.distributed`, and launching its ranks."""
