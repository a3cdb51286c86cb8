"""The plain data behind `fit`'s answer. See docs/json.md."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from d2flops.results.gpu_data import GpuTime
from d2flops.results.method import Method
from d2flops.results.notes import Note

#: The reserve is these bytes for the CUDA context, plus a share of the peak for fragmentation.
CUDA_CONTEXT_BYTES = 1 << 29
#: The allocator reuses its blocks well if every step asks for the same sizes, as a classifier's do.
STEADY_FRAGMENTATION, VARYING_FRAGMENTATION = 0.06, 0.1
#: The objects in the first image of a made-up batch. COCO's most crowded image has 93.
MADE_UP_CROWD = 100
#: How many times a project's mapper is drawn from, and how many batches of its loader are read.
MAPPER_DRAWS, LOADER_BATCHES = 64, 20


class Origin(Enum):
    """Who decided a setting of the training step."""

    USER = auto()
    #: The model's config, or its library's way of training it.
    RECIPE = auto()
    ASSUMED = auto()
    #: The project's own code, which decides only the size.
    MAPPER = auto()
    LOADER = auto()


@dataclass
class StepSetup:
    """The training step that was counted."""

    precision: str
    precision_origin: Origin
    optimizer: str
    optimizer_origin: Origin
    #: None if a loader's batch holds no image.
    size: tuple[int, int] | None = None
    size_origin: Origin = Origin.LOADER
    #: The batch is padded beyond its images' size, because it may hold both wide and tall ones.
    is_padded: bool = False
    takes_targets: bool = False
    #: The name and the number of objects of each image in the batch. Empty if they were made up.
    crowded_images: list[tuple[str, int]] = field(default_factory=list)
    #: How many images a mosaic or a mix-up makes into one.
    images_in_one: int = 1
    #: How many batches of a loader were counted.
    loader_batches: int = 0


@dataclass
class Need:
    """The bytes that training needs at one batch size."""

    #: The tensors of one step, by kind.
    split: dict[str, int]
    #: What is allowed for the workspace of the GPU's kernels.
    allowance: int
    #: The activations of the modules that hold the most.
    largest_consumers: dict[str, int]
    #: The share of the peak that is reserved for the allocator's unusable blocks.
    fragmentation: float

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
        return CUDA_CONTEXT_BYTES + round(self.fragmentation * self.peak)

    @property
    def total(self) -> int:
        """What the GPU must have."""
        return self.peak + self.reserve

    @property
    def fixed(self) -> int:
        """The part of the total that grows with neither the batch nor the image."""
        growing = self.split["activations"] + self.allowance
        return self.total - round((1 + self.fragmentation) * growing)


@dataclass
class Remedy:
    """One change to a step that does not fit, and what the step then needs."""

    need: Need
    precision: str | None = None
    shape: tuple[int, int] | None = None
    batch_size: int | None = None
    #: Over how many steps the smaller batch's gradients add up to the whole batch's.
    accumulation: int = 1
    overrides: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class FitData(Need):
    """Whether training fits, with what it needs at `batch_size`."""

    fits: bool
    batch_size: int
    #: 0 if no batch fits. None for a loader, whose batches have one size.
    largest_batch_size: int | None
    gpu_memory: int
    method: Method
    versions: dict[str, str]
    notes: list[Note]
    step: StepSetup
    remedies: list[Remedy]
    #: The time of a step at `batch_size`, if a GPU was named.
    gpu_time: GpuTime | None
