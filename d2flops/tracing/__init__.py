"""The `torch.jit.trace` recorder, behind detectron2's and fvcore's interfaces."""
