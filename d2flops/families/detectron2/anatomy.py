"""Where detectron2's models keep their backbone and neck, and their inputs' ground truth."""

from d2flops.families.layouts import Layout

# The feature pyramid is built around the backbone, and takes its name.
LAYOUTS = [Layout(backbone=r"backbone\.(bottom_up|net|body)", neck="backbone")]
#: The keys of an input dict that hold no pixels.
GROUND_TRUTH = ("instances", "sem_seg")
