"""Choosing the text that each open-vocabulary model is told to find."""

from collections.abc import Sequence

from d2flops.data.dataset import Dataset
from d2flops.errors import InputError
from d2flops.families.subject import Subject
from d2flops.results.method import Prompt, PromptSource


def choose_prompts(
    subjects: Sequence[Subject], datasets: Sequence[Dataset], asked: Sequence[str] | None
) -> list[Prompt | None]:
    """Give each subject its prompt. A model that takes none, or that has a loader, gets None."""
    prompts = [
        _prompt_for(subject, dataset, asked)
        if subject.takes_prompt and dataset.loader is None
        else None
        for subject, dataset in zip(subjects, datasets, strict=True)
    ]
    if asked and not any(prompts):
        if any(subject.takes_prompt for subject in subjects):
            raise InputError("A loader brings its own text, so `prompt=` has no effect. Remove it.")
        who = "This model takes no" if len(subjects) == 1 else "None of these models takes a"
        raise InputError(f"{who} text prompt, so `prompt=` has no effect. Leave it out.")
    for subject, prompt in zip(subjects, prompts, strict=True):
        if prompt is not None:
            subject.set_prompt(prompt.texts)
    return prompts


def _prompt_for(subject: Subject, dataset: Dataset, asked: Sequence[str] | None) -> Prompt:
    if asked:
        return Prompt(tuple(asked), PromptSource.USER)
    if subject.own_prompt:
        return Prompt(tuple(subject.own_prompt), PromptSource.MODEL)
    if dataset.categories:
        return Prompt(tuple(dataset.categories), PromptSource.DATA)
    return Prompt(("object",), PromptSource.DEFAULT)
