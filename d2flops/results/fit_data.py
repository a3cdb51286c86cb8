"""The plain data behind `fit`'s answer. See docs/json.md."""

from dataclasses import dataclass
from enum import Enum, auto

from d2flops.results.method import Method
from d2flops.results.notes import Note

#: The reserve is these bytes for the CUDA context, plus this share of the peak for fragmentation.
CUDA_CONTEXT_BYTES = 1 << 29
FRAGMENTATION = 0.1
#: The objects in the first image of a made-up batch. COCO's most crowded image has 93.
MADE_UP_CROWD = 100


class Origin(Enum):
    """Who decided a setting of the training step."""

    USER = auto()
    #: The model's config, or its library's way of training it.
    RECIPE = auto()
    ASSUMED = auto()


@dataclass
class StepSetup:
    """The training step that was counted."""

    size: tuple[int, int]
    size_origin: Origin
    #: The batch is padded to a square, because it may hold both wide and tall images.
    is_padded: bool
    takes_targets: bool
    #: The name and the number of objects of each image in the batch. Empty if they were made up.
    crowded_images: list[tuple[str, int]]
    #: How many images a mosaic or a mix-up makes into one.
    images_in_one: int
    precision: str
    precision_origin: Origin
    optimizer: str
    optimizer_origin: Origin


@dataclass
class Need:
    """The bytes that training needs at one batch size."""

    #: The tensors of one step, by kind.
    split: dict[str, int]
    #: What is allowed for the workspace of the GPU's kernels.
    allowance: int
    #: The activations of the modules that hold the most.
    largest_consumers: dict[str, int]

    @property
    def tensors(self) -> int:
        """The tensors of all kinds together."""
        return sum(self.split.values())

    @property
    def peak(self) -> int:
        """The figure to set beside `torch.cuda.max_memory_allocated()`."""
        return self.tensors + self.allowance

    @property
    def reserve(self) -> int:
        """The room for the CUDA context and for the gaps between the allocator's blocks."""
        return CUDA_CONTEXT_BYTES + round(FRAGMENTATION * self.peak)

    @property
    def total(self) -> int:
        """What the GPU must have."""
        return self.peak + self.reserve


@dataclass
class FitData(Need):
    """Whether training fits, with what it needs at `batch_size`."""

    fits: bool
    batch_size: int
    #: 0 if no batch fits.
    largest_batch_size: int
    gpu_memory: int
    method: Method
    versions: dict[str, str]
    notes: list[Note]
    step: StepSetup
