"""The sentence for each note in `results/notes.py`.

Reports are saved with these sentences and read by Python and the command line alike, so one
names a flag only where the figures are wrong without it.
"""

from collections import Counter

from d2flops.render.words import folded, joined, listed, plural
from d2flops.results import notes

_MOST_KINDS = 4
# For `str.format`, which is given the note as `n`. `note_text` has the sentences that need more.
_TEMPLATES: dict[type[notes.Note], str] = {
    notes.FreeText: "{n.text}",
    notes.UnlabelledImages: "Images with no label file have no objects: {n.count:,} of "
    "{n.total:,}.",
    notes.MissingSplit: "The {n.split} split of {n.file} names {n.path}, which is not here.",
    notes.SkippedMethod: "{n.name} is not like nn.Module's, and may start a trainer, so it was not "
    "called. Only the module's `training` flag was set. If it changes the model, call it yourself "
    "first.",
    notes.ChangedZooModel: "This zoo model holds code from outside its library: see what the setup "
    "does.",
    notes.CommaInPrompt: "The prompt is one text, commas and all. For several classes, give each "
    "its own.",
    notes.DefaultPrompt: 'The data names no categories, so the prompt is "{n.text}". More text '
    "costs more: give the prompt that you will use.",
    notes.ChannelsAsFrames: "The model's first layer ran once for each channel of the image. If it "
    "took the channels for the frames of a clip, these figures are wrong: give it a clip, as in "
    "--input 1x2x3xHxW for two frames.",
    notes.BlankImages: "The data has sizes alone, so the mapper was given blank images.",
    notes.MadeUpGroundTruth: "The data has no annotations, so the ground truth was made up.",
    notes.WholeBatches: "The loader's batches hold several images. Each sample is a whole batch, "
    "so these figures are not for one image.",
    notes.RandomHeads: "The heads have random weights, so the boxes that they pass on, and the "
    "cost of those, are not a trained model's. Load a trained checkpoint, or use capacity mode.",
    notes.HarmlessRandomHeads: "The heads have random weights; this model's MACs do not depend on "
    "them.",
    notes.FullForeground: "At capacity a sampler finds all the foreground boxes that it may keep, "
    "so any mask or keypoint head costs more than in most real steps. Measured mode gives the cost "
    "of one.",
    notes.UncappedFilter: "Nothing caps the filter at {n.line}. At capacity it kept all {n.kept:,} "
    "elements, and counted work follows, so a real image may cost far less. Measured mode gives "
    "that.",
    notes.LeakedTensors: "Tensors from this count are still held outside the model, by a hook or a "
    "cache. They hold zeros, not results: discard them.",
    notes.NoEstimate: "There is no whole-dataset estimate: its fixed part was not counted.",
    notes.PassInterrupted: "There is no figure for {n.figure}: its pass was interrupted.",
    notes.UnmeasuredMatches: "The matcher could not be run for real here, so every anchor was "
    "taken to match. The memory may be overstated.",
    notes.UnknownBranchInTraining: "{n.line} branches on a value computed from the pixels. Other "
    "values may run more of the model than was counted, and need more memory.",
    notes.UncappedFilterInTraining: "Nothing caps the filter at {n.line}. It was taken to keep all "
    "{n.kept:,} elements, so a real step may need far less memory.",
    notes.BatchLimitReached: "Batches over {n.limit:,} are not tried.",
    notes.NoLoss: "The model returns no loss, so the mean square of its outputs stood in for one.",
    notes.EmptyBatchTried: "Also tried a batch with no ground truth: batch {n.number}.",
    notes.EmptyBatchNotTried: "No batch without ground truth was tried: a loader made the batches.",
    notes.PartialDiagnosis: "Partial: the run was interrupted, so later batches were not tried.",
}


def note_text(note: notes.Note) -> str:
    """The note as one or more whole sentences."""
    match note:
        case notes.LabelImagesLeftOut(folder, counts):
            return f"Label images in {folder} were left out: {counts_text(counts)}."
        case notes.UnreadFormats(folder, counts):
            return f"Files in {folder} could not be read, for their format: {counts_text(counts)}."
        case notes.UnopenedFolders(folder, paths):
            return (
                f"Folders or links in {folder} could not be opened: {len(paths):,}, "
                f"such as {min(paths)}."
            )
        case notes.MovedImages(image_list, found):
            name, file = next(iter(found.items()))
            return (
                f"Images that are not where {image_list} says were found by name: {len(found):,}, "
                f"such as {name} at {file}."
            )
        case notes.SkippedImages(count):
            return f"Skipped {plural(count, 'unreadable image')}."
        case notes.UnexpectedKeys(count, example, are_deeper_layers):
            deeper = "They are layers of a deeper model, so the weights do not count as trained."
            other = "Check that this is the model that it was trained as."
            return (
                f"The model has no place for {count} of the checkpoint's keys, such as {example}. "
                f"{deeper if are_deeper_layers else other}"
            )
        case notes.AmbiguousCheckpoint(loaded, other):
            return (
                f"The checkpoint's weights under {loaded or 'its top level'} were loaded. Those "
                f"under {other or 'its top level'} match as many keys: to count with them, save "
                "them in a file of their own."
            )
        case notes.ShapeChanged((height, width), became, by_mapper):
            resizer = "mapper" if by_mapper else "model"
            return f"The {resizer} was given {height}x{width}, but made that {became} itself."
        case notes.LeftOutArguments(names):
            return (
                f"The model was given an image alone, without its optional {joined(names)}. Any "
                f"work on that is not counted: to add it, give --input {names[0]}=SHAPE."
            )
        case notes.RandomHeads(may_be_trained=True):
            return (
                "Part of the cost depends on the weights. If they are random, it is not a trained "
                "model's: load a trained checkpoint, or use capacity mode."
            )
        case notes.StateRestored(attributes):
            return (
                f"The model changed its state, in {listed(attributes)}. That was undone after each "
                "sample, so each was counted as a first frame. If the model remembers earlier "
                "frames, count it with --sequence."
            )
        case notes.ForwardOnly(modules):
            return (
                f"{listed(modules, 1)} ran, but the loss that the model returned does not depend "
                "on it, so no backward pass is counted there."
            )
        case notes.MergeableConvolutions(modules):
            where = listed([name or "the model" for name in modules], 1)
            return (
                f"Parallel convolutions are summed in {where}, as in RepVGG's training form. They "
                "can be merged, so the deployed form costs less: convert the model to count that."
            )
        case notes.UnreadSizeKeys(keys):
            return (
                f"The size takes no account of the project's own {listed(list(keys))}. If training "
                "has another size, name the project's mapper or give the shape."
            )
        case notes.UnrealLatency(made_up_images, untrained, may_be_trained):
            causes = ["the images are made up"] if made_up_images else []
            if untrained:
                causes.append(f"the weights {'may be' if may_be_trained else 'are'} random")
            return (
                f"The latency is not a real model's on real images: {' and '.join(causes)}, so "
                "the work that depends on values, such as NMS and ROI heads, was not really timed."
            )
        case notes.UnseenMemory(operators):
            return f"The memory that {', '.join(operators)} keeps to itself is not seen."
        case notes.BatchSource(number, image, emptied):
            return f"Batch {number} is {image}{' with no ground truth' if emptied else ''}."
    return _TEMPLATES[type(note)].format(n=note)


def counts_text(counts: dict[str, int]) -> str:
    """The commonest kinds with their numbers, such as "12 HEIC, 3 CR2"."""
    commonest = Counter(counts).most_common()
    items = [f"{count:,} {kind}" for kind, count in commonest]
    if rest := sum(count for _, count in commonest[_MOST_KINDS:]):
        items[_MOST_KINDS:] = [folded(f"{rest:,} more", items[_MOST_KINDS:])]
    return ", ".join(items)
