"""The pass behind `gpu=`: what a model would launch on a GPU, and how long that would take."""
