"""Selects a run's charts and tables. The live page shows the main charts, and the report shows all of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import xarray as xr

from raysample.analysis.results import Results
from raysample.analysis.shapes import get_main_column, get_varying_columns, is_grid, is_profile_table
from raysample.errors import InputError
from raysample.plotting.plots import (
    DIFFERENCE_COLUMN,
    Panel,
    create_overlay_panels,
    create_panels,
    create_time_series_panels,
)
from raysample.statistics.estimate_history import EstimateRecord
from raysample.storage.checkpoint import Checkpoint

_TABLE_TITLES = {
    "observables": "Averages, with the bias removed",
    "transition": "Transition temperature",
    "basins": "Basins, each with a state near its bottom",
    "cvs": "What each CV and each coupled pair contributes",
}
# For a run without a surface, by main table: the chart title, and the metrics that show its progress.
_NON_SURFACE_CHARTS = {
    "thermo": ("Means while cooling", ["temperature", "lowest_energy"]),
    "overlaps": ("Recall of each pattern", ["overlap", "lowest_overlap"]),
    None: ("Averages", ["error"]),
}
_MAX_PAIR_COUNT = 3


class Chart(NamedTuple):
    name: str  # the stem of its file name
    title: str
    panels: list[Panel]


def _try_export(export: Callable[[], xr.Dataset]) -> Iterator[xr.Dataset]:
    """Yield the result of `export`, or nothing if it raises InputError because the run has no such result."""
    with suppress(InputError):
        yield export()


def get_main_surfaces(results: Results) -> list[xr.Dataset]:
    """Return the main result as grids: a single grid, one for each CV, or none."""
    for main in _try_export(results.get_main_result):
        if is_profile_table(main):
            return [results.free_energy(name) for name in dict.fromkeys(main["cv"].values)]
        if is_grid(main):
            return [main]
    return []


def create_main_panels(results: Results, column: str | None) -> list[Panel]:
    """Return the panels of the main result, or those of the history if the main result has none."""
    return create_panels(results.get_main_result(), column) or create_panels(results.history(), column)


def get_progress_columns(checkpoint: Checkpoint) -> list[str]:
    """Return the history columns that best indicate the run's progress."""
    return [
        name
        for name in _NON_SURFACE_CHARTS[checkpoint.main_table_name][1]
        if any(name in row for row in checkpoint.history)
    ]


def create_past_results(checkpoint: Checkpoint, record: EstimateRecord) -> Results:
    """Return results whose grid and profile weights are those of `record`, without errors."""
    latest = checkpoint.estimate
    assert latest is not None
    grid_logs, *profile_logs = (log_weight[None].astype(float) for log_weight in record["log_weights"])
    profiles = [replace(profile, log_weight=logs) for profile, logs in zip(latest.profiles, profile_logs, strict=True)]
    estimate = replace(
        latest.truncate_replicates(1), group_fractions=np.zeros(0), log_weight=grid_logs, profiles=profiles
    )
    return Results(replace(checkpoint, estimate=estimate, status=checkpoint.status | {"steps": record["steps"]}))


def _compute_differences(series: list[xr.Dataset], column: str) -> list[xr.Dataset]:
    def subtract_latest(earlier: xr.Dataset) -> xr.Dataset:
        change = earlier[column] - series[-1][column]
        return earlier.assign({DIFFERENCE_COLUMN: (change - change.median()).assign_attrs(earlier[column].attrs)})

    return [subtract_latest(earlier) for earlier in series[:-1]]


class Charts:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._results = checkpoint, Results(checkpoint)
        self._surfaces, self._history = get_main_surfaces(self._results), self._results.history()
        self._history["error"].attrs["target"] = checkpoint.status["stop"]["error"]
        if self._surfaces:
            self._history["error"].attrs |= self._surfaces[0]["error"].attrs
            self._column = get_main_column(self._surfaces[0])
            self._title = self._column.replace("_", " ").capitalize()

    def create_main_charts(self) -> list[Chart]:
        return [chart for chart in self._iterate_main_charts() if chart.panels]

    def create_all_charts(self) -> list[Chart]:
        return [chart for chart in (*self._iterate_main_charts(), *self._iterate_detail_charts()) if chart.panels]

    def create_tables(self) -> dict[str, xr.Dataset]:
        exports = {title: getattr(self._results, name) for name, title in _TABLE_TITLES.items()}
        if (main := self._checkpoint.main_table_name) == "overlaps":
            exports[_NON_SURFACE_CHARTS[main][0]] = self._results.get_main_result
        elif main:
            exports["The lowest state"] = partial(self._results.get_stored_table, "minimum")
        columns = {"free_energy", "error", "energy", *self._get_cv_names()}  # a basin also has every coordinate
        return {
            title: dataset[[name for name in dataset if name in columns]] if "basin" in dataset.dims else dataset
            for title, export in exports.items()
            for dataset in _try_export(export)
        }

    def _get_cv_names(self) -> list[str]:
        estimate = self._checkpoint.estimate
        axes = [*estimate.grid.axes, *(profile.axis for profile in estimate.profiles)] if estimate else []
        return [axis.name for axis in axes]

    def _create_metric_panels(self, columns: Iterable[str]) -> list[Panel]:
        return [panel for column in columns for panel in create_panels(self._history, column)]

    def _iterate_main_charts(self) -> Iterator[Chart]:
        if not self._surfaces:
            for main in _try_export(self._results.get_main_result):
                yield Chart("result", _NON_SURFACE_CHARTS[self._checkpoint.main_table_name][0], create_panels(main))
            columns = [
                name for name in get_progress_columns(self._checkpoint) if name in get_varying_columns(self._history)
            ]
            yield Chart("convergence", "The course of the run", self._create_metric_panels(columns))
            return
        yield Chart(
            self._column, self._title, [panel for surface in self._surfaces for panel in create_panels(surface)]
        )
        for name, title, column in (
            ("error", "Its standard error", "error"),
            ("histogram", "Samples in each bin", "count"),
        ):
            yield Chart(name, title, create_overlay_panels(self._surfaces, column))
        yield Chart("convergence", "The error over the run", create_panels(self._history, "error"))

    def _iterate_detail_charts(self) -> Iterator[Chart]:
        if self._surfaces:
            yield from self._iterate_surface_charts()
        if "lesson" in get_varying_columns(self._history) and "couplings" in self._checkpoint.result_tables:
            table_name = self._checkpoint.config["method"].get("rule", "couplings")
            yield Chart(
                table_name, f"The learnt {table_name}", create_panels(self._results.get_stored_table(table_name))
            )
        plotted = {*get_progress_columns(self._checkpoint), *self._checkpoint.result_tables.get("thermo", ())}
        other_columns = [name for name in get_varying_columns(self._history) if name not in plotted]
        yield Chart("history", "Other measures over the run", self._create_metric_panels(other_columns))

    def _iterate_surface_charts(self) -> Iterator[Chart]:
        for thermo in _try_export(self._results.thermo):
            yield Chart("thermo", "Thermodynamics", create_panels(thermo))
        main_cvs = [str(name) for surface in self._surfaces for name in surface.dims]
        plotted = main_cvs if len(main_cvs) == len(self._surfaces) else []
        marginals = (getattr(self._results, self._column)(name) for name in self._get_cv_names() if name not in plotted)
        yield Chart(
            "profiles",
            f"{self._title} along each CV",
            [panel for marginal in marginals for panel in create_panels(marginal)],
        )
        for cvs in _try_export(self._results.cvs):
            yield Chart("cvs", "Which CVs matter", create_panels(cvs))
            pairs = [list(pair) for pair in zip(cvs["cv"].values, cvs["partner"].values, strict=True) if pair[1]]
            pair_surfaces = map(self._results.free_energy, pairs[: _MAX_PAIR_COUNT * (len(main_cvs) > 2)])
            yield Chart(
                "pairs",
                "The most strongly coupled pairs",
                [panel for surface in pair_surfaces for panel in create_panels(surface)],
            )
        if len(self._checkpoint.estimate_history) > 1:
            series_list = self._create_time_series(())
            yield Chart("over_time", f"{self._title} over time", create_time_series_panels(series_list, self._column))
            if len(series_list) == 1:
                yield Chart(
                    "change",
                    "How it has settled",
                    create_time_series_panels([_compute_differences(series_list[0], self._column)], DIFFERENCE_COLUMN),
                )

    def _create_time_series(self, cvs: Sequence[str]) -> list[list[xr.Dataset]]:
        """Return the past surfaces over `cvs`, or over all CVs if it is empty. Tensor ABF stores only profiles."""
        estimate = self._checkpoint.estimate
        assert estimate is not None
        surfaces = (
            [[name] for name in cvs or self._get_cv_names()[: estimate.biased_profile_count]]
            if estimate.tensor
            else [cvs]
        )
        past_results = [create_past_results(self._checkpoint, record) for record in self._checkpoint.estimate_history]
        return [[getattr(results, self._column)(names) for results in past_results] for names in surfaces]

    def create_history_panels(self, cvs: Sequence[str]) -> list[Panel]:
        if not (self._surfaces and self._checkpoint.estimate_history):
            raise InputError("this run has no surface to show over time; plot its history")
        return create_time_series_panels(self._create_time_series(cvs), self._column)
