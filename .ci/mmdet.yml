# For `make test-mmdet`. On a current torch, mmcv and detectron2 have no build in common.
name: d2flops-mmdet
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - mmcv=2.2.0=cpu*
  - mmdet=3.3.0
  - torchvision
  - pip
