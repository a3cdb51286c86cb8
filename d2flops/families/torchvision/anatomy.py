"""Where torchvision's detectors keep their backbone and neck."""

from d2flops.families.layouts import Layout

LAYOUTS = [
    # The feature pyramid is built around the backbone, and takes its name.
    Layout(backbone=r"backbone\.body", neck="backbone"),
    Layout(backbone=r"backbone\.features", neck=r"backbone\.extra"),  # SSD
]
