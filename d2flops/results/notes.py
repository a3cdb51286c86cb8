"""The notes that qualify a result, as data. `render/notes.py` turns each into a sentence.

A note's class is its code. To learn whether a result has one, test for the class.
"""

from collections.abc import Iterable

from msgspec import Struct


class Note(Struct, frozen=True):
    """Something that the reader of a result should know."""


class FreeText(Note, frozen=True):
    """A note that comes already worded: from a model's family, or from a saved report."""

    text: str


def as_notes(notes: Iterable[Note | str]) -> list[Note]:
    """Wrap the strings among a family's notes."""
    return [FreeText(note) if isinstance(note, str) else note for note in notes]


# ---- the data


class LabelImagesLeftOut(Note, frozen=True):
    """A folder also holds masks or depth maps. `counts` has the number of each kind."""

    folder: str
    counts: dict[str, int]


class UnreadFormats(Note, frozen=True):
    """A folder holds images that Pillow cannot read. `counts` has the number of each format."""

    folder: str
    counts: dict[str, int]


class UnopenedFolders(Note, frozen=True):
    """Some subfolders or links could not be opened."""

    folder: str
    paths: list[str]


class MovedImages(Note, frozen=True):
    """A list's paths were out of date. `found` maps each to the file of the same name."""

    image_list: str
    found: dict[str, str]


class UnlabelledImages(Note, frozen=True):
    """Some images have no label file."""

    count: int
    total: int


class MissingSplit(Note, frozen=True):
    """A dataset's preferred split is not on this machine, so another was used."""

    file: str
    split: str
    path: str


class SkippedImages(Note, frozen=True):
    """Unreadable images were left out, as the user allowed."""

    count: int


# ---- the model and its inputs


class UnexpectedKeys(Note, frozen=True):
    """A checkpoint has keys that the model lacks."""

    count: int
    example: str
    are_deeper_layers: bool


class AmbiguousCheckpoint(Note, frozen=True):
    """Two state dicts in a checkpoint match equally well. Each is named by the keys above it."""

    loaded: str
    other: str


class SkippedMethod(Note, frozen=True):
    """A `train` or `eval` method was not called, because it may start a trainer."""

    name: str


class ChangedZooModel(Note, frozen=True):
    """A setup function put the user's code into a library's baseline."""


class CommaInPrompt(Note, frozen=True):
    """The prompt is a single text that looks like a list of classes."""


class DefaultPrompt(Note, frozen=True):
    """Neither the user, the model nor the data named a class to find."""

    text: str


class BlankImages(Note, frozen=True):
    """A mapper needs image files, and the data has only sizes."""


class MadeUpGroundTruth(Note, frozen=True):
    """Training needs annotations, and the data has none."""


class WholeBatches(Note, frozen=True):
    """The samples of the user's loader hold several images each."""


class LeftOutArguments(Note, frozen=True):
    """The model has optional arguments that may be further inputs, and it was given none."""

    names: list[str]


class ChannelsAsFrames(Note, frozen=True):
    """The model's first layer ran on as many images as the one that it was given has channels."""


class ShapeChanged(Note, frozen=True):
    """The model or its mapper resized an image whose shape the user had fixed."""

    asked: tuple[int, int]
    became: str
    by_mapper: bool


# ---- the count


class RandomHeads(Note, frozen=True):
    """Measured mode ran without trained weights, and the cost depends on values."""

    #: The user's own code built the model, and may have loaded weights itself.
    may_be_trained: bool = False


class HarmlessRandomHeads(Note, frozen=True):
    """Measured mode ran without trained weights, but the cost does not depend on values."""


class FullForeground(Note, frozen=True):
    """In training at capacity, a sampler keeps as many foreground boxes as it may."""


class ForwardOnly(Note, frozen=True):
    """Trainable modules ran in the forward pass, but no gradient reached them."""

    modules: list[str]


class UncappedFilter(Note, frozen=True):
    """At capacity a filter without a limit kept every element, and counted work followed."""

    line: str
    kept: int


class MergeableConvolutions(Note, frozen=True):
    """These modules sum parallel convolutions, which deployment would merge."""

    modules: list[str]


class StateRestored(Note, frozen=True):
    """The model left state in these attributes, and that was undone after each sample."""

    attributes: list[str]


class LeakedTensors(Note, frozen=True):
    """A hook or a cache kept tensors from capacity mode, which hold no real values."""


class NoEstimate(Note, frozen=True):
    """The whole dataset's mean was to be estimated, but could not be."""


# ---- memory, latency and fit


class PassInterrupted(Note, frozen=True):
    """Ctrl-C stopped the pass for `figure`, such as "memory", after the count had finished."""

    figure: str


class UnmeasuredMatches(Note, frozen=True):
    """A matcher could not be run for real, so every anchor was taken to match."""


class UnknownBranchInTraining(Note, frozen=True):
    """A training step branches on the pixels at this line, and another way may do more work."""

    line: str


class UncappedFilterInTraining(Note, frozen=True):
    """In a training step a filter without a limit kept every element, and counted work followed."""

    line: str
    kept: int


class UnreadSizeKeys(Note, frozen=True):
    """A project's config has keys of its own that may change the size of training images."""

    keys: tuple[str, ...]


class UnrealLatency(Note, frozen=True):
    """The model's work depends on values, and it was timed without real weights or images."""

    made_up_images: bool
    untrained: bool
    may_be_trained: bool


class UnseenMemory(Note, frozen=True):
    """These operators bypass torch, so the memory that they allocate is unknown."""

    operators: list[str]


class BatchLimitReached(Note, frozen=True):
    """The largest batch that is ever tried fits."""

    limit: int


# ---- unused parameters


class NoLoss(Note, frozen=True):
    """The model returns no loss, so one was made from its outputs."""


class EmptyBatchTried(Note, frozen=True):
    """The batch with this number had no ground truth."""

    number: int


class EmptyBatchNotTried(Note, frozen=True):
    """The user's loader made the batches, so none could be emptied of ground truth."""


class BatchSource(Note, frozen=True):
    """The image behind a batch that a finding gives by its number."""

    number: int
    image: str
    emptied: bool


class PartialDiagnosis(Note, frozen=True):
    """Ctrl-C stopped the diagnosis before all its batches had run."""
