"""The objects that the Python API returns. Each is a view of plain data from `results/`."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

from d2flops.errors import InputError, UnknownNameError, suggestion
from d2flops.files import check_writable, write_atomically
from d2flops.render.document import Detail
from d2flops.render.formats import figure_warnings, file_content, format_of, render
from d2flops.render.writers.json import Result, to_dict
from d2flops.results.columns import METRICS
from d2flops.results.cost_data import ReportData, Row
from d2flops.results.diagnosis_data import DiagnosisData, Reason, names_at
from d2flops.results.fit_data import FitData
from d2flops.results.saved import report_from_dict
from d2flops.results.summary import Summary
from d2flops.results.table_data import ComparisonData

Data = TypeVar("Data", bound=Result)
Figure = TypeVar("Figure", int, Summary)


class _View(Generic[Data]):
    """A result that shows as text in a terminal and as HTML in a notebook, and can be saved."""

    def __init__(self, data: Data) -> None:
        self._data = data

    def to_dict(self) -> dict[str, Any]:
        """The whole result, ready for `json.dump`. docs/json.md describes the keys."""
        return to_dict(self._data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result to a file, in the format of its suffix. See docs/reports.md."""
        self._save(Path(path).expanduser(), Detail())

    def _save(self, path: Path, detail: Detail) -> None:
        format = format_of(path, type(self._data))
        check_writable(path)
        write_atomically(path, file_content(self._data, format, detail))
        for warning in figure_warnings(self._data, [format]):
            warnings.warn(warning, stacklevel=3)

    def __repr__(self) -> str:
        return render(self._data, "text")

    def _repr_html_(self) -> str:
        return render(self._data, "notebook")


class CostReport(_View[ReportData], Generic[Figure]):
    """What `Report` and `DatasetReport` share. They differ in the type of a figure."""

    def _figure(self, summary: Summary) -> Figure:
        raise NotImplementedError

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        depth: int = 1,
        by_operator: bool = False,
        by_layer: bool = False,
    ) -> None:
        """Write the report to a file, in the format of its suffix. See docs/reports.md.

        It shows `depth` levels of modules, and can list each operator and each layer too.
        """
        if not isinstance(depth, int) or depth < 0:
            raise InputError(f"`depth=` is {depth!r}. Use a whole number, 0 or more.")
        self._save(Path(path).expanduser(), Detail(depth, by_operator, by_layer))

    def _column(self, rows: dict[str, Row], metric: str) -> dict[str, Figure]:
        if metric not in METRICS:
            raise UnknownNameError(f"Unknown metric {metric!r}. Use one of: {', '.join(METRICS)}.")
        return {name: self._figure(row[metric]) for name, row in rows.items()}

    def total(self, metric: str = "macs", module: str = "") -> Figure:
        """One metric of one module with its descendants; by default, of the whole model."""
        modules = self._data.modules
        name = module if module in modules else self._data.aliases.get(module)
        if name is None:
            hint = suggestion(str(module), modules) or " `by_module()` lists the names."
            raise UnknownNameError(f"The model has no module {module!r}.{hint}")
        return self._column({name: modules[name]}, metric)[name]

    def by_module(self, metric: str = "macs") -> dict[str, Figure]:
        """One metric of each module with its descendants, by its name in `named_modules`."""
        return self._column(self._data.modules, metric)

    def by_operator(self, metric: str = "macs") -> dict[str, Figure]:
        """One metric of each operator that adds to it."""
        rows = self._data.operators
        figures = self._column(rows, metric)
        return {name: figure for name, figure in figures.items() if rows[name][metric].max}

    @property
    def macs(self) -> Figure:
        """The multiply-accumulates of convolutions, matrix products and other contractions."""
        return self.total("macs")

    @property
    def activations(self) -> Figure:
        """The elements that contractions put out in the forward pass."""
        return self.total("activations")

    @property
    def value_dependent_macs(self) -> Figure:
        """The MACs that run after the pixels first decided a shape or a branch."""
        return self.total("value_dependent_macs")

    @property
    def parameters(self) -> int:
        """The elements of all parameters. Tied weights count once."""
        return self._data.total.parameters

    @property
    def trainable_parameters(self) -> int:
        """The elements of the parameters that require a gradient."""
        return self._data.total.trainable_parameters

    @property
    def used_parameters(self) -> int | None:
        """The elements of the parameters that some sample's pass read. None in an older report."""
        return self._data.total.used_parameters

    @property
    def uncounted(self) -> dict[str, int]:
        """Operators that may be costly and have no rule, with their calls over all samples."""
        return dict(self._data.uncounted)

    @property
    def peak_memory(self) -> Figure | None:
        """The most bytes that live tensors take. None unless `memory` was asked for."""
        return self._figure(self._data.memory.peak) if self._data.memory else None

    @property
    def latency_ms(self) -> float | None:
        """The median time of a sample. None unless `latency` was asked for."""
        return self._data.latency.median_ms if self._data.latency else None


class Report(CostReport[int]):
    """The cost of one call, as exact integers for the whole batch."""

    def _figure(self, summary: Summary) -> int:
        return summary.max


class DatasetReport(CostReport[Summary]):
    """The cost of a call over many samples. Each per-sample figure is a `Summary`."""

    def _figure(self, summary: Summary) -> Summary:
        return summary

    @property
    def num_samples(self) -> int:
        """How many samples the figures cover."""
        return self._data.num_samples

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "DatasetReport":
        """Read a report's JSON, from this release or an earlier one."""
        return cls(report_from_dict(saved))


class Comparison(_View[ComparisonData]):
    """The costs of several models, with each one's difference from the first."""

    @property
    def reports(self) -> list[DatasetReport]:
        """Each model's own report, in the order given."""
        return [DatasetReport(data) for data in self._data.reports]


class FitReport(_View[FitData]):
    """Whether training fits in a GPU's memory."""

    @property
    def fits(self) -> bool:
        """Whether the batch that was asked for fits, or else whether any does."""
        return self._data.fits

    @property
    def largest_batch_size(self) -> int | None:
        """The most images that fit on the GPU, or 0 if no batch does. None for a loader."""
        return self._data.largest_batch_size

    @property
    def peak(self) -> int:
        """The bytes of that batch's tensors, with the allowance for workspace."""
        return self._data.peak


class ParameterDiagnosis(_View[DiagnosisData]):
    """Which parameters do not train, why, and whether DistributedDataParallel fails on them."""

    @property
    def reasons(self) -> dict[str, Reason]:
        """Why each parameter does not train, by its name. Healthy parameters are absent."""
        return self._data.reasons

    @property
    def breaks_ddp(self) -> list[str]:
        """The parameters on which DDP fails, with its default settings."""
        return self._data.breaks_ddp

    def names_at(self, indices: Iterable[int]) -> dict[int, str]:
        """Name the parameters in DDP's error, "Parameter indices which did not receive grad"."""
        return names_at(self._data.ddp_order, indices)
