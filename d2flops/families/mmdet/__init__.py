"""mmdetection 3: its bundled configs, any other config file, and detectors that the user built."""

from d2flops.families.mmdet.family import MMDetection

FAMILY = MMDetection()
