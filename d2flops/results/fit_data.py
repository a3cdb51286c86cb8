"""The plain data behind `fit`'s answer. docs/json.md describes each field."""

from dataclasses import dataclass, field


@dataclass
class FitData:
    """Whether training fits, and where its memory goes. Sizes are in bytes."""

    fits: bool
    batch_size: int
    #: 0 if no batch fits.
    largest_batch_size: int
    gpu_memory: int
    #: The tensors of one step, by kind.
    split: dict[str, int]
    #: For the workspace of the GPU's kernels.
    allowance: int
    #: Left free beside the peak, for what it leaves out.
    reserve: int
    #: The activations of the modules that hold the most.
    largest_consumers: dict[str, int]
    #: The names of those in the batch, each once.
    images: list[str]
    method: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def tensors(self) -> int:
        """All the kinds together."""
        return sum(self.split.values())

    @property
    def peak(self) -> int:
        """To set beside `torch.cuda.max_memory_allocated()`."""
        return self.tensors + self.allowance
