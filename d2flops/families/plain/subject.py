"""Models that no family adopts."""

from functools import cached_property

from d2flops.anatomy import Anatomy
from d2flops.data.dataset import Size
from d2flops.families.detectron2.anatomy import GROUND_TRUTH
from d2flops.families.detectron2.anatomy import LAYOUTS as DETECTRON2_LAYOUTS
from d2flops.families.layouts import anatomy_by_names
from d2flops.families.subject import Subject
from d2flops.families.torchvision.anatomy import LAYOUTS as TORCHVISION_LAYOUTS
from d2flops.families.transformers.anatomy import LAYOUTS as TRANSFORMERS_LAYOUTS
from d2flops.families.transformers.anatomy import with_inner_detectors


class PlainSubject(Subject):
    """A model of no known family. Most copy or wrap the large libraries' modules and names."""

    assumed_resizing = "none, as the model is of no known family"

    @cached_property
    def anatomy(self) -> Anatomy:
        """Guessed from the names that detectron2, torchvision and transformers use, in turn."""
        layouts = [*DETECTRON2_LAYOUTS, *TORCHVISION_LAYOUTS, *TRANSFORMERS_LAYOUTS]
        return with_inner_detectors(anatomy_by_names(self.model, layouts, GROUND_TRUTH), self.model)

    def input_size(self, original: Size) -> Size:
        return original
