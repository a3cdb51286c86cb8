"""Counting through `torch.jit.trace`, with the interfaces of detectron2 and fvcore."""
