"""Models that no family adopts."""

from functools import cached_property

from d2flops.anatomy import Anatomy
from d2flops.data.dataset import Size
from d2flops.families.detectron2 import subject as detectron2
from d2flops.families.layouts import anatomy_by_names
from d2flops.families.subject import Subject
from d2flops.families.torchvision import subject as torchvision
from d2flops.families.transformers import anatomy as transformers


class PlainSubject(Subject):
    """A model of no known family. Most copy or wrap the large libraries' modules and names."""

    assumed_resizing = "none, as the model is of no known family"

    @cached_property
    def anatomy(self) -> Anatomy:
        """Guessed from the names that detectron2, torchvision and transformers use, in turn."""
        layouts = [*detectron2.LAYOUTS, *torchvision.LAYOUTS, *transformers.LAYOUTS]
        anatomy = anatomy_by_names(self.model, layouts, detectron2.GROUND_TRUTH)
        return transformers.with_inner_detectors(anatomy, self.model)

    def input_size(self, original: Size) -> Size:
        return original
