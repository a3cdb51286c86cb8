# detectron2 is not on PyPI. Everything else that d2flops needs comes with `pip install .`.
name: d2flops
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - detectron2=0.6=cpu*
  - pytorch=2.10.*=cpu*
  - torchvision
  - pip
