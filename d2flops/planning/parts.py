"""Laying the parts that the user names over those that the models' families found."""

from collections.abc import Sequence

from d2flops.errors import UnknownNameError, suggestion
from d2flops.families.subject import Subject
from d2flops.settings import Parts
from d2flops.torch_utils.wrappers import bare_names


def choose_parts(subjects: Sequence[Subject], parts: Parts | None) -> None:
    """Change each subject's anatomy for the modules that it has. One that none has is an error."""
    if parts is None:
        return
    part_of = part_of_each_module(parts)
    spellings = [_spellings(subject) for subject in subjects]
    known = {name for names in spellings for name in names}
    for module in sorted(part_of.keys() - known):
        hint = suggestion(module, known) or " A report's table of modules has the names."
        raise UnknownNameError(f"`parts=` names {module!r}, but there is no such module.{hint}")
    for subject, names in zip(subjects, spellings, strict=True):
        own: dict[str, list[str]] = {}
        for module, part in part_of.items():
            if module in names:
                own.setdefault(part, []).extend(names[module])
        subject.anatomy = subject.anatomy.with_parts(own)


def part_of_each_module(parts: Parts) -> dict[str, str]:
    return {module: part for part, modules in parts.items() for module in modules}


def _spellings(subject: Subject) -> dict[str, list[str]]:
    """Map any name of a module to all its names without wrappers, as it may have two parents."""
    bare = bare_names(subject.runnable)
    by_module: dict[int, list[str]] = {}
    spellings = {}
    for name, module in subject.runnable.named_modules(remove_duplicate=False):
        names = spellings[name] = by_module.setdefault(id(module), [])
        names.append(bare[name])
        spellings[bare[name]] = names
    return spellings
