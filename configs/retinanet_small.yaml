_BASE_: base_small.yaml
MODEL:
  META_ARCHITECTURE: RetinaNet
  BACKBONE:
    NAME: build_retinanet_resnet_fpn_backbone
  RESNETS:
    OUT_FEATURES: [res3, res4, res5]
  FPN:
    IN_FEATURES: [res3, res4, res5]
  ANCHOR_GENERATOR:
    SIZES: [[16], [32], [64], [128], [256]]
  RETINANET:
    NUM_CLASSES: 3
    NUM_CONVS: 2
