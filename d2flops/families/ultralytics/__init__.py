"""Ultralytics' models: its bundled and users' YAML files, `.pt` files and `YOLO` objects."""

from d2flops.families.ultralytics.family import Ultralytics

FAMILY = Ultralytics()
