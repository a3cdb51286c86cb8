"""Making a `Plan` for each model: building it, and choosing its data, mode and device."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from d2flops.data.dataset import Dataset
from d2flops.data.targets import Purpose
from d2flops.errors import Error, InputError
from d2flops.families.importing.stubs import stubbed
from d2flops.families.inputs import InputSpec, parse_inputs, size_without_images
from d2flops.families.registry import family_named
from d2flops.families.subject import Subject
from d2flops.parallel.distributed import World
from d2flops.planning.channels import other_channels
from d2flops.planning.datasets import dataset_before_building, datasets_for, scenes_at
from d2flops.planning.failures import model_failure
from d2flops.planning.mappers import build_mapper, is_stream
from d2flops.planning.setups import run_setups
from d2flops.planning.subjects import (
    choose_parts,
    choose_prompts,
    is_stock,
    load_subject,
    part_of_each_module,
)
from d2flops.results.method import (
    DataKind,
    DataSource,
    Method,
    MethodCodes,
    Mode,
    ModeChoice,
    ModeReason,
    Prompt,
    digest,
)
from d2flops.settings import Model, Settings, name_of
from d2flops.torch_utils.call import Call, as_call, first_float_weight, signature_text
from d2flops.torch_utils.devices import DeviceChoice, cuda_on_cpu


@dataclass(frozen=True)
class Plan:
    """Everything that is settled before a model runs. Every pass starts from one."""

    model: Model
    subject: Subject
    settings: Settings
    dataset: Dataset
    mode_choice: ModeChoice
    #: The processes that share the samples.
    world: World = field(default_factory=World)
    #: The project's own mapper, and a folder for the images that it needs as files.
    mapper: Callable[[Any], Any] | None = None
    scratch_folder: str = ""
    prompt: Prompt | None = None
    #: The arguments that the user described, or else that the model showed it takes.
    inputs: Sequence[InputSpec] = ()
    #: False if those leave no use for images, so that the dataset only stands in for some.
    uses_images: bool = True
    #: The seeds that a mapper gets for the images in turn. By default each image has its own.
    mapper_seeds: Sequence[int] = ()
    #: The caller brought the inputs. They are run as they are: not seeded, moved or described.
    has_own_inputs: bool = False
    #: How many they are, for the progress bar, if they say.
    num_own_inputs: int | None = None
    #: What the samples are made for. Memory and time need ground truth in its real form.
    purpose: Purpose = "count"
    #: Follow a GPU's kernels and autocast, even on a CPU. Only capacity mode can.
    as_on_a_gpu: bool = False
    #: What an error calls the model, if it is a row of a table.
    row_name: str = ""

    @property
    def mode(self) -> Mode:
        """Whether the model runs for real or at capacity."""
        return self.mode_choice.mode

    @property
    def seed(self) -> int:
        """The seed that was asked for, or else the config's, or else 0."""
        return next(s for s in (self.settings.seed, self.subject.seed, 0) if s is not None)

    @property
    def has_own_pipeline(self) -> bool:
        """Whether the project's code makes the inputs, and not the model's family."""
        return self.mapper is not None or self.dataset.loader is not None

    @property
    def device(self) -> torch.device:
        """Where the model is."""
        return first_float_weight(self.subject.model).device

    def with_settings(self, **changes: Any) -> "Plan":
        return replace(self, settings=replace(self.settings, **changes))

    def in_mode(self, mode: Mode) -> "Plan":
        return replace(self, mode_choice=self.mode_choice._replace(mode=mode))

    @contextmanager
    def explaining(self, sample: Callable[[], str]) -> Iterator[None]:
        """Turn the model's exception into an error that names the `sample` that it failed on."""
        try:
            yield
        except Exception as error:
            if isinstance(error, Error) or self.has_own_inputs:
                raise
            signature = None if self.has_own_pipeline else signature_text(self.subject.model)
            raise model_failure(error, sample(), signature) from error

    def method(self) -> Method:
        """How a result of this plan is obtained."""
        if self.has_own_inputs:
            return Method()
        model, subject, source = self.model, self.subject, self.dataset.source
        shape, weights = self.settings.shape, subject.weights
        is_resized = not (shape or self.has_own_pipeline)
        path = os.path.realpath(source.name) if source.kind is DataKind.PATH else source.name
        loaded = "unknown" if weights.from_user_code else "loaded"
        return Method(
            model=model.name,
            label=model.label,
            overrides=dict(model.overrides),
            setup=list(map(name_of, model.setup)),
            changed_defaults=subject.changed_defaults,
            stubs=list(model.stubs),
            mapper="" if model.mapper is None else name_of(model.mapper),
            part_of=part_of_each_module(self.settings.parts or {}),
            inputs=list(map(str, self.inputs)),
            inputs_are_guessed=not model.inputs,
            data=source if self.uses_images else None,
            shape=shape,
            prompt=self.prompt or (subject.fixed_prompt if self.dataset.loader is None else None),
            resizing=subject.assumed_resizing if is_resized else "",
            weights=weights,
            device=str(self.device),
            seed=self.seed,
            codes=MethodCodes(
                data_kind=source.kind.value if self.uses_images else "",
                data_name=(Path(source.name).name or Path(path).name) if self.uses_images else "",
                data_id=digest(path, source.split, source.sizes_only, shape),
                prompt_id=digest(self.prompt.texts) if self.prompt else "",
                weights_kind="random" if weights.description is None else loaded,
            ),
        )


@contextmanager
def planned(
    models: list[Model],
    settings: Settings,
    world: World | None = None,
    needs_own_data: bool = False,
    is_comparison: bool = False,
) -> Iterator[list[Plan]]:
    """Build the models, and give them all the same data and mode. Run the plans within the block.

    With `needs_own_data`, a config's missing dataset is an error. In a comparison, a setup that all
    the models share leaves the defaults of a library's baselines alone.
    """
    world = world or World()
    if settings.latency and world.size > 1:
        raise InputError("`latency=True` times one process alone. Run it without the others.")
    if settings.sequence and world.size > 1:
        raise InputError("`sequence=True` runs the frames in order, so it takes one process.")
    shares_setup = is_comparison and all(model.setup == models[0].setup for model in models)
    models = _without_mapper_on_baselines(models)
    devices = DeviceChoice(settings.device, world.local_rank if world.size > 1 else None)
    has_mappers = any(model.mapper is not None for model in models)
    scratch = TemporaryDirectory(prefix="d2flops-") if has_mappers else nullcontext("")
    with scratch as folder, stubbed([name for model in models for name in model.stubs]):
        with _building(models, settings, _may_be_measured(models[0], settings, None)):
            has_hooks = any([run_setups(model).config_hooks for model in models])
        named = dataset_before_building(models, settings, has_hooks)
        needs_values = _may_be_measured(models[0], settings, named)
        with _building(models, settings, needs_values):
            subjects = [
                load_subject(
                    model,
                    settings,
                    devices,
                    needs_values,
                    shares_its_setup=shares_setup,
                    data=named,
                )
                for model in models
            ]
        datasets = datasets_for(models, subjects, settings, named, needs_own_data)
        choice = ModeChoice(*_choose_mode(subjects, settings, datasets), is_shared=len(models) > 1)
        runs_for_real = choice.mode == "measured" or settings.latency
        prompts, plans = choose_prompts(subjects, datasets, settings.prompt), []
        for model, subject, data, prompt in zip(models, subjects, datasets, prompts, strict=True):
            if isinstance(model.source, str):  # the caller's own module stays where it is
                subject.move_to(devices.device(runs_for_real, subject.device))
            mapper = None
            if model.mapper is not None:
                mapper = build_mapper(model.mapper, subject.project_config(), settings.training)
            plan = Plan(model, subject, settings, data, choice, world, mapper, folder, prompt)
            plans.append(plan if plan.has_own_pipeline else _with_inputs(plan))
        choose_parts(subjects, settings.parts)
        yield plans


def plan_for_inputs(
    subject: Subject, settings: Settings, samples: Any, name: str, adapt: Callable[[Call], Call]
) -> Plan:
    """The plan for the caller's own `samples`, which errors call `name`. Each is `adapt`ed."""
    if not is_stream(samples):
        raise InputError(
            f"`{name}` must be a list, data loader or generator of the model's inputs, "
            f"not {type(samples).__name__}. Put a single one in a list."
        )

    def calls() -> Iterable[Call]:
        # A data loader must start, and draw its seed, only once the model is guarded.
        for sample in samples:
            yield adapt(as_call(sample))

    choose_parts([subject], settings.parts)
    dataset = Dataset(DataSource(DataKind.REGISTERED, f"`{name}`"), has_pixels=True, loader=calls())
    choice = ModeChoice(settings.mode or "measured", ModeReason.ASKED)
    plan = Plan(Model(subject.runnable), subject, settings, dataset, choice, has_own_inputs=True)
    with suppress(TypeError, NotImplementedError):  # a stream need not know its length
        plan = replace(plan, num_own_inputs=len(range(len(samples))[: settings.num_inputs]))
    return plan


def _with_inputs(plan: Plan) -> Plan:
    """Add the arguments that the user described, or else the channels that the model shows."""
    subject, settings = plan.subject, plan.settings
    specs = parse_inputs(plan.model.inputs or subject.own_inputs, subject)
    if not specs and (channels := other_channels(subject, settings.shape)):
        specs = [InputSpec("", (1, channels, "H", "W"))]
    if (size := size_without_images(specs, subject)) is None:
        return replace(plan, inputs=specs)
    has_another_size = settings.shape not in (None, size) and len(specs[0].shape) > 3
    if "data" in settings.given or has_another_size:
        idle = "data" if "data" in settings.given else "shape"
        raise InputError(
            f"None of `inputs=` has H and W, so `{idle}=` has no effect. Leave it out, or write "
            "HxW for the size of the image."
        )
    plan = replace(plan, inputs=specs, uses_images=False, dataset=scenes_at(size, settings))
    return plan.with_settings(shape=size)


def _without_mapper_on_baselines(models: list[Model]) -> list[Model]:
    """A mapper that a whole comparison was given is the project's, and not its baselines'."""
    shared = models[0].mapper
    if shared is None or any(m.mapper != shared for m in models) or all(map(is_stock, models)):
        return models
    return [replace(model, mapper=None) if is_stock(model) else model for model in models]


def _building(
    models: list[Model], settings: Settings, may_be_measured: bool
) -> AbstractContextManager[None]:
    """Models that are sure to run on the CPU get it for `.cuda()`, even at import."""
    is_on_cpu = str(settings.device) == "cpu" if settings.device else not may_be_measured
    are_named = all(isinstance(model.source, str) for model in models)
    return cuda_on_cpu(hides_gpus=False) if is_on_cpu and are_named else nullcontext()


def _may_be_measured(first: Model, settings: Settings, dataset: Dataset | None) -> bool:
    """False if capacity mode is certain before any model is built, so no weights are needed."""
    if settings.latency:
        return True
    if settings.mode is not None:
        return settings.mode == "measured"
    if dataset is not None:
        return dataset.has_pixels
    if settings.data is not None or first.loader is not None:
        return True
    return isinstance(first.source, str) and family_named(first.source)[0].names_datasets


def _choose_mode(
    subjects: list[Subject], settings: Settings, datasets: list[Dataset]
) -> tuple[Mode, ModeReason]:
    if settings.mode is not None:
        return settings.mode, ModeReason.ASKED
    if not all(dataset.has_pixels for dataset in datasets):
        return "capacity", ModeReason.NO_IMAGES
    untrained = [subject.weights for subject in subjects if not subject.weights.trained]
    if not untrained:
        return "measured", ModeReason.TRAINED_AND_REAL
    may_be_trained = any(weights.from_user_code for weights in untrained)
    return "capacity", ModeReason.NO_WEIGHTS_LOADED if may_be_trained else ModeReason.NO_WEIGHTS
