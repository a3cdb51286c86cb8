"""The words in which a report states its method."""

from collections.abc import Mapping
from typing import Any

from d2flops.render.words import listed
from d2flops.results.method import (
    DataKind,
    DataSource,
    Fallback,
    Method,
    ModeChoice,
    ModeReason,
    Prompt,
    PromptSource,
    SavedMethod,
    Weights,
)

_MOST_PROMPTS = 5
_LONGEST_PROMPT = 60
_DATA_KINDS: dict[str, str] = {
    DataKind.LOADER: "the loader {}",
    DataKind.SCENES: "the built-in synthetic scenes ({})",
    DataKind.ONE_SCENE: "one synthetic scene",
}
_FALLBACKS = {
    Fallback.NO_DATA_GIVEN: "no data was given",
    Fallback.DATASET_NOT_HERE: "the config's dataset is not here",
}
_PROMPT_SOURCES = {
    PromptSource.USER: "as asked",
    PromptSource.MODEL: "the model's own",
    PromptSource.DATA: "the data's category names",
    PromptSource.DEFAULT: "by default",
}
_MODE_REASONS = {
    ModeReason.ASKED: "as asked",
    ModeReason.TOOL_DEFAULT: "by default",
    ModeReason.TRAINED_AND_REAL: "as there are trained weights and real images",
    ModeReason.NO_IMAGES: "as there are no real images",
    ModeReason.NO_WEIGHTS: "as there are no trained weights",
    ModeReason.NO_WEIGHTS_LOADED: "as there are no trained weights that d2flops loaded",
}


def method_text(method: Method | SavedMethod) -> dict[str, str]:
    """The method under the keys that docs/json.md lists, without those that do not apply."""
    if isinstance(method, SavedMethod):
        codes = vars(method.codes)
        return {key: text for key, text in method.saved.items() if key not in codes}
    parts = (f"{module or 'the rest'} in {part}" for module, part in method.part_of.items())
    precision = method.cpu_memory_precision
    guessed = ", as the model shows" if method.inputs_are_guessed else ""
    text = {
        "model": method.label or method.model,
        "source": method.label and method.model,
        "overrides": overrides_text(method.overrides),
        "setup": ", ".join(method.setup),
        "changed": ", ".join(method.changed_defaults),
        "stubs": ", ".join(method.stubs),
        "mapper": method.mapper,
        "inputs": " ".join(method.inputs) + guessed if method.inputs else "",
        "parts": ", ".join(parts),
        "data": method.data and data_text(method.data, method.shape),
        "prompt": method.prompt and _prompt_text(method.prompt),
        "resizing": method.resizing,
        "weights": method.weights and weights_text(method.weights),
        "run": method.device and f"on {method.device}, seed {method.seed}",
        "mode": method.mode and _mode_text(method.mode),
        "memory": precision and cpu_memory_text(precision),
    }
    return {key: value for key, value in text.items() if value}


def labelled(method: dict[str, str]) -> list[tuple[str, str]]:
    """A method's text as the lines of a footer. The model is left to the title."""
    return [(key.capitalize(), text) for key, text in method.items() if key != "model"]


def overrides_text(overrides: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in overrides.items())


def data_phrase(kind: str, name: str) -> str:
    """What a sentence calls a dataset, given its `DataKind`."""
    return _DATA_KINDS.get(kind, "{}").format(name)


def data_text(source: DataSource, shape: tuple[int, int] | None = None) -> str:
    """A dataset with all that a report says of it. Error messages name it so too."""
    text = data_phrase(source.kind, source.name)
    if source.split:
        text += f" ({source.split} split: {', '.join(source.split_paths)})"
    if source.sizes_only:
        text += " (sizes only)"
    if source.fallback:
        text += f", as {_FALLBACKS[source.fallback]}"
    return f"{text}, at {shape[0]}x{shape[1]}" if shape else text


def weights_text(weights: Weights) -> str:
    if weights.description is None:
        return f"random ({weights.why_random})" if weights.why_random else "random"
    if (keys := weights.keys) is None:
        return weights.description
    text = f"{weights.description}: {keys.matched} of {keys.total} keys matched"
    if names := keys.missing_parameters:
        text += f"; {len(names)} parameters stay random, from {names[0]}"
    if names := keys.missing_buffers:
        text += f"; {len(names)} buffers are missing, from {names[0]}"
    return text


def cpu_memory_text(precision: str) -> str:
    """Memory that was tracked on a CPU will mostly be read as a GPU's, so say how they differ."""
    autocast = " and autocast types" if precision in ("fp16", "bf16") else ""
    return (
        f"live tensors alone, with the CPU's attention kernels{autocast}, which a GPU may choose "
        "differently"
    )


def _prompt_text(prompt: Prompt | str) -> str:
    if isinstance(prompt, str):
        return prompt
    quoted = [
        f'"{text[:_LONGEST_PROMPT]}..."' if len(text) > _LONGEST_PROMPT else f'"{text}"'
        for text in prompt.texts
    ]
    return f"{listed(quoted, _MOST_PROMPTS)} ({_PROMPT_SOURCES[prompt.source]})"


def _mode_text(choice: ModeChoice) -> str:
    text = f"{choice.mode}, {_MODE_REASONS[choice.reason]}"
    lacks_weights = choice.reason in (ModeReason.NO_WEIGHTS, ModeReason.NO_WEIGHTS_LOADED)
    return f"{text} for every model" if lacks_weights and choice.is_shared else text
