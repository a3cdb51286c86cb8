# A ResNet-50 at a quarter of its width, on small images: seconds on a CPU, and no download.
VERSION: 2
SEED: 0
MODEL:
  WEIGHTS: ""
  PIXEL_STD: [57.375, 57.12, 58.395]
  RESNETS:
    STEM_OUT_CHANNELS: 16
    WIDTH_PER_GROUP: 16
    RES2_OUT_CHANNELS: 64
  FPN:
    OUT_CHANNELS: 32
INPUT:
  MIN_SIZE_TRAIN: [256]
  MAX_SIZE_TRAIN: 416
  MIN_SIZE_TEST: 256
  MAX_SIZE_TEST: 416
DATASETS:
  TRAIN: [d2flops_synthetic]
  TEST: [d2flops_synthetic]
TEST:
  DETECTIONS_PER_IMAGE: 20
