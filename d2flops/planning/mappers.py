"""Building a project's own mapper or loader, as its training script would."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from d2flops.data.dataset import Dataset
from d2flops.errors import InputError
from d2flops.families.importing.user_code import find_function, names_a_config, parameters_of
from d2flops.families.registry import libraries_as_set_up_by
from d2flops.families.subject import ProjectConfig
from d2flops.planning.failures import blaming
from d2flops.results.method import DataKind, DataSource
from d2flops.settings import Code, name_of

_MEANS_TRAINING = re.compile(r"(is_)?train(ing)?")


def build_mapper(code: Code, config: ProjectConfig, training: bool) -> Callable[[Any], Any]:
    """The function from a dataset dict to the model's input that the user's `mapper` stands for.

    That may be a key of the config, a class or a factory, which is built, or the function itself.
    """
    with _building("mapper", code, config):
        mapper = _resolve(code, config)
        if not _is_a_key(code, config):
            first = next(iter(parameters_of(mapper)), None)
            takes_a_dict = first is None or not (names_a_config(first) or _is_training_flag(first))
            if inspect.isclass(mapper) or not takes_a_dict:
                mapper = _call_factory(mapper, config.cfg, second=training, training=training)
    if not callable(mapper):
        raise InputError(
            f"The mapper {name_of(code)} gave a {type(mapper).__name__} for the config, and not a "
            "function of a dataset dict. A function that returns ready inputs goes in `loader=`."
        )
    return mapper


def loader_dataset(code: Code, config: ProjectConfig, training: bool) -> Dataset:
    """The dataset whose samples come from the user's `loader`."""
    loader = _Loader(code, config, training)
    return Dataset(DataSource(DataKind.LOADER, name_of(code)), has_pixels=True, loader=loader)


def is_stream(items: Any) -> bool:
    """Whether this can be a list, data loader or generator of samples."""
    is_iterable = isinstance(items, Iterable) or hasattr(items, "__getitem__")
    return is_iterable and not isinstance(items, str | bytes | Mapping)


class _Loader:
    """Builds the user's loader afresh for each pass, after the seed has been set."""

    def __init__(self, code: Code, config: ProjectConfig, training: bool) -> None:
        self._code, self._config, self._training = code, config, training
        with _building("loader", code, config):
            self._function = None if _is_a_key(code, config) else _resolve(code, config)

    def __iter__(self) -> Iterator[Any]:
        code, config, training = self._code, self._config, self._training
        with _building("loader", code, config):
            if self._function is None:
                batches = _resolve(code, config)
            else:
                batches = _call_factory(self._function, config.cfg, config.test_dataset, training)
        if not is_stream(batches) or hasattr(batches, "ndim"):
            raise InputError(
                f"The loader {name_of(code)} returned a {type(batches).__name__}. Return a list, "
                "a data loader or a generator, each item of which is the model's input."
            )
        with blaming(f"The loader {name_of(code)} failed"):
            yield from batches


@contextmanager
def _building(kind: str, code: Code, config: ProjectConfig) -> Iterator[None]:
    advice = " The model has no config, so any `cfg` was None." if config.cfg is None else ""
    with blaming(f"Cannot build the {kind} {name_of(code)}", advice):
        with libraries_as_set_up_by([code]):
            yield


def _is_a_key(code: Code, config: ProjectConfig) -> bool:
    return isinstance(code, str) and ":" not in code and config.instantiate is not None


def _resolve(code: Code, config: ProjectConfig) -> Any:
    """The object at a key of the config, or the function or class that `code` is or names."""
    if config.instantiate and _is_a_key(code, config):
        return config.instantiate(name_of(code))
    return find_function(code) if isinstance(code, str) else code


def _is_training_flag(parameter: inspect.Parameter) -> bool:
    return bool(_MEANS_TRAINING.fullmatch(parameter.name))


def _call_factory(function: Any, cfg: Any, second: Any, training: bool) -> Any:
    """Call a factory with whichever it takes of `cfg`, one `second` argument and `training`."""
    parameters = parameters_of(function)
    constructor = function.__init__ if inspect.isclass(function) else function
    # detectron2's `@configurable` shows the signature that takes no config.
    if hasattr(function, "from_config") and (hasattr(constructor, "__wrapped__") or not parameters):
        parameters = parameters_of(function.from_config)
    mode = {parameter.name: training for parameter in parameters if _is_training_flag(parameter)}
    others = [parameter for parameter in parameters if not _is_training_flag(parameter)]
    args, kwargs = [], {}
    for parameter, value in zip(others, (cfg, second), strict=False):
        if parameter.default is parameter.empty or (value is cfg and names_a_config(parameter)):
            if parameter is parameters[0] and parameter.kind is not parameter.KEYWORD_ONLY:
                args.append(value)
            else:
                kwargs[parameter.name] = value
    return function(*args, **kwargs, **mode)
