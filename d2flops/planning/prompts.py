"""Which text each prompted model of a run gets, and how a report states it."""

from collections.abc import Sequence
from typing import NamedTuple

from d2flops.data.dataset import Dataset
from d2flops.errors import InputError
from d2flops.families.subject import Subject

_DEFAULT = ("object",)
_MOST_SHOWN = 5
_LONGEST_SHOWN = 60


class Prompt(NamedTuple):
    """The texts that a model is given, and where they came from."""

    texts: tuple[str, ...]
    source: str

    def describe(self) -> str:
        shown = [
            f'"{text[:_LONGEST_SHOWN]}{"..." * (len(text) > _LONGEST_SHOWN)}"'
            for text in self.texts[:_MOST_SHOWN]
        ]
        more = len(self.texts) - len(shown)
        return f"{', '.join(shown)}{f' and {more:,} more' * bool(more)} ({self.source})"


def choose_prompts(
    subjects: Sequence[Subject], datasets: Sequence[Dataset], asked: Sequence[str] | None
) -> list[Prompt | None]:
    """Set each subject's `prompt`. A model that takes none, or has a loader, gets None."""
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
        if len(asked) == 1 and "," in asked[0]:
            note = "The prompt is one text, commas and all. For several classes, give each its own."
            subject.notes = [*subject.notes, note]
        return Prompt(tuple(asked), "as asked")
    if subject.own_prompt:
        return Prompt(tuple(subject.own_prompt), "the model's own")
    if dataset.categories:
        return Prompt(tuple(dataset.categories), "the data's category names")
    note = (
        f'The data names no categories, so the prompt is "{_DEFAULT[0]}". More text costs more: '
        "give the prompt that you will use."
    )
    subject.notes = [*subject.notes, note]
    return Prompt(_DEFAULT, "by default")
