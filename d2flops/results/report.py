"""The reports that `analyze` and `analyze_dataset` return."""

from typing import Any, Generic, TypeVar

from d2flops.errors import UnknownNameError, suggestion
from d2flops.results import serialization
from d2flops.results.data import METRICS, ReportData, Row
from d2flops.results.summary import Summary

Figure = TypeVar("Figure", int, Summary)


class _Views(Generic[Figure]):
    def __init__(self, data: ReportData) -> None:
        self._data = data

    def _figure(self, summary: Summary) -> Figure:
        raise NotImplementedError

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
        """Each module with its descendants, by its name in `named_modules`."""
        return self._column(self._data.modules, metric)

    def by_operator(self, metric: str = "macs") -> dict[str, Figure]:
        """Each operator that adds to the metric."""
        rows = self._data.operators
        figures = self._column(rows, metric)
        return {name: figure for name, figure in figures.items() if rows[name][metric].max}

    @property
    def macs(self) -> Figure:
        return self.total("macs")

    @property
    def activations(self) -> Figure:
        return self.total("activations")

    @property
    def value_dependent_macs(self) -> Figure:
        """The work done after the pixels first decided a shape or a branch."""
        return self.total("value_dependent_macs")

    @property
    def parameters(self) -> int:
        return self._data.total.parameters

    @property
    def trainable_parameters(self) -> int:
        return self._data.total.trainable_parameters

    @property
    def uncounted(self) -> dict[str, int]:
        """Operators that may be costly and have no rule, with their calls over all samples."""
        return dict(self._data.uncounted)

    def to_dict(self) -> dict[str, Any]:
        """The whole report, ready for `json.dump`."""
        return serialization.to_dict(self._data)

    def __str__(self) -> str:
        from d2flops.render import render_report

        return render_report(self._data, "text")

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        from d2flops.render import render_report

        return render_report(self._data, "notebook")


class Report(_Views[int]):
    """The cost of one call, as exact integers for the whole batch."""

    def _figure(self, summary: Summary) -> int:
        return summary.max


class DatasetReport(_Views[Summary]):
    """The cost of a call over many samples. Each per-sample figure is a `Summary`."""

    def _figure(self, summary: Summary) -> Summary:
        return summary

    @property
    def num_samples(self) -> int:
        return self._data.num_samples

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "DatasetReport":
        """Read what `to_dict` or `--format json` wrote, in this release or an earlier one."""
        return cls(serialization.from_dict(saved))
