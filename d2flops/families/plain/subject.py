"""Models that no family adopts."""

import re
from functools import cached_property

from d2flops.anatomy import Anatomy
from d2flops.data.dataset import Size
from d2flops.families.detectron2 import subject as detectron2
from d2flops.families.layouts import anatomy_by_names
from d2flops.families.subject import Subject
from d2flops.families.torchvision import subject as torchvision
from d2flops.families.transformers import anatomy as transformers
from d2flops.torch_utils.call import signature_of

# Ground truth, attention masks and switches, which a model's users do not miss.
_NO_INPUT = re.compile(
    r"targets?|(\w*_)?labels?|annotations|att\w*_mask|(gt|return|output|use|is)_\w+"
)


class PlainSubject(Subject):
    """A model of no known family. Most copy or wrap the large libraries' modules and names."""

    assumed_resizing = "none, as the model is of no known family"

    @cached_property
    def anatomy(self) -> Anatomy:
        """Guessed from the names that detectron2, torchvision and transformers use, in turn."""
        layouts = [*detectron2.LAYOUTS, *torchvision.LAYOUTS, *transformers.LAYOUTS]
        anatomy = anatomy_by_names(self.model, layouts, detectron2.GROUND_TRUTH)
        return transformers.with_inner_detectors(anatomy, self.model)

    @property
    def needs_an_image(self) -> bool:  # type: ignore[override]
        """Whether the first argument is required."""
        first = next(iter(signature_of(self.model).parameters.values()), None)
        return (
            first is not None and first.default is first.empty and first.kind != first.VAR_KEYWORD
        )

    def left_out_arguments(self) -> list[str]:
        """The optional arguments that may be further inputs, such as a second camera's image."""
        return [
            name
            for name, one in list(signature_of(self.model).parameters.items())[1:]
            if one.default is None
            and not _NO_INPUT.fullmatch(name)
            and (one.annotation is one.empty or "Tensor" in str(one.annotation))
        ]

    def input_size(self, original: Size) -> Size:
        return original
