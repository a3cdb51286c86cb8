# The oldest Python and torch that pyproject.toml allows. lowest_versions.py pins the rest.
name: d2flops-lowest
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.10
  - detectron2=0.6=cpu*
  - pytorch=2.4.0=cpu*
  - torchvision=0.19.0
  - pip
