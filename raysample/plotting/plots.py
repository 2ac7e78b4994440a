"""Converts any export to figure panels, selected by the dataset's dimensions, columns and units."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, Normalize
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from raysample.analysis.shapes import (
    find_optimal_bin,
    get_main_column,
    get_numeric_columns,
    get_value_columns,
    is_grid,
    is_profile_table,
    split_profiles,
)
from raysample.arrays import Array
from raysample.errors import InputError
from raysample.space.units import MOLECULAR_UNITS

Panel = Callable[[Axes], None]
DIFFERENCE_COLUMN = "difference from the last"
_MAX_VECTOR_POINTS = 5000
_MAX_BAR_COUNT, _MAX_LEGEND_ENTRIES = 24, 10
MAX_TICK_COUNT = 5  # per axis; ticks account for most of a plot's rendering time
_COLOUR_MAPS = {"error": "magma", "count": "cividis", DIFFERENCE_COLUMN: "RdBu_r", "coupling": "magma"}
_ZERO_BASED_COLUMNS = "error", "count"
_COLUMN_LABELS = {"count": "samples", "error": "standard error", "free_energy": "free energy"}
_COLUMN_LABELS |= {name: name.replace("_", " ") for name in ("heat_capacity", "cooling_rate")}
_COLUMN_LABELS |= {"total": "RMS contribution to the surface"}
_MIN_DECADES = 0.7  # with fewer, a logarithmic axis has no room for its labels
_LOG_SCALE_METRICS = "error", "residual"


def _escape_text(text: object) -> str:
    """Escape dollar signs, between which Matplotlib would parse the text as a formula."""
    return str(text).replace("$", r"\$")


def _format_label(values: xr.DataArray) -> str:
    name, units = str(values.name), values.attrs.get("units")
    name = _escape_text(_COLUMN_LABELS.get(name, name))
    if not units:
        return name
    units = "$k_B$" if units == "k_B" else _escape_text(units).replace("the model's ", "")
    return (" " if len(name) < 16 else "\n").join([name, f"({units})"])


def _get_plot_values(dataset: xr.Dataset, column: str) -> Array:
    """Return the values of `column`, with zero counts as NaN so that bins without data are blank."""
    values = dataset[column].values.astype(float)
    return np.where(values > 0, values, np.nan) if column == "count" else values


def _get_errors(dataset: xr.Dataset, column: str) -> Array | None:
    names = [f"{column}_error"] + ["error"] * (column == get_main_column(dataset) != "error")
    return next((dataset[name].values for name in names if name in dataset), None)


def _draw_line(axes: Axes, x: Array, y: Array, **style: Any) -> None:
    is_finite = np.pad(np.isfinite(y), 1)
    is_isolated = is_finite[1:-1] & ~is_finite[:-2] & ~is_finite[2:]  # a line does not show isolated points
    axes.plot(x, y, linewidth=1.3, marker="." if is_isolated.any() else "", markevery=list(is_isolated), **style)


def _set_x_axis(axes: Axes, coordinate: xr.DataArray) -> None:
    """Label the x axis and set it to the full range of `coordinate`, so that unsampled regions are visible."""
    axes.set_xlabel(_format_label(coordinate))
    if "min" in coordinate.attrs:
        axes.set_xlim(coordinate.attrs["min"], coordinate.attrs["max"])


def _draw_curve(dataset: xr.Dataset, column: str, axes: Axes) -> None:
    coordinate, y = dataset[dataset[column].dims[0]], _get_plot_values(dataset, column)
    order = np.argsort(coordinate.values)
    x, y, errors = coordinate.values[order], y[order], _get_errors(dataset, column)
    _draw_line(axes, x, y)
    if errors is not None:
        low, high = y - 2 * errors[order], y + 2 * errors[order]
        axes.fill_between(x, low, high, alpha=0.3, linewidth=0, rasterized=len(x) > _MAX_VECTOR_POINTS)
    if column in _ZERO_BASED_COLUMNS:
        axes.set_ylim(0, 1.1 * np.nanmax(y, initial=0) or 1)
    _set_x_axis(axes, coordinate)
    axes.set_ylabel(_format_label(dataset[column]))


def create_colour_scale(values: Array, column: str) -> Normalize:
    """Clip outliers, such as bins on a steep wall, which would otherwise take up most of the colour range."""
    finite_values = values[np.isfinite(values)]
    if not finite_values.size:
        return Normalize(0, 1)
    if column in _ZERO_BASED_COLUMNS:
        return Normalize(0, np.quantile(finite_values, 0.98) or 1)
    if column == DIFFERENCE_COLUMN:
        return CenteredNorm(halfrange=float(np.quantile(abs(finite_values), 0.95)) or 1)
    low, high = finite_values.min(), finite_values.max()
    if column == "free_energy":
        high = min(high, low + 2.5 * (np.median(finite_values) - low))
    return Normalize(low, high if high > low else low + 1)


def _draw_map(dataset: xr.Dataset, column: str, axes: Axes, title: str = "", scale: Normalize | None = None) -> None:
    x, y = (dataset[name] for name in dataset[column].dims)
    values = _get_plot_values(dataset, column).T
    scale = scale or create_colour_scale(values, column)
    assert scale.vmin is not None and scale.vmax is not None
    margins = [float(np.ptp(centres.values)) / max(len(centres) - 1, 1) / 2 or 0.5 for centres in (x, y)]
    extent = (x.values[0] - margins[0], x.values[-1] + margins[0], y.values[0] - margins[1], y.values[-1] + margins[1])
    colour_map = _COLOUR_MAPS.get(column, "viridis")
    image = axes.imshow(values, colour_map, scale, aspect="auto", interpolation="none", origin="lower", extent=extent)
    if column not in _COLOUR_MAPS and min(values.shape) > 1 and np.isfinite(values).any():
        levels = np.linspace(scale.vmin, scale.vmax, 14)[1:-1]
        axes.contour(x, y, values, levels, colors="white", linewidths=0.4, alpha=0.6, linestyles="solid")
    extend = ("neither", "min", "max", "both")[(values < scale.vmin).any() + 2 * (values > scale.vmax).any()]
    axes.figure.colorbar(image, label=_format_label(dataset[column]), extend=extend, ticks=MaxNLocator(MAX_TICK_COUNT))
    axes.set(xlabel=_format_label(x), ylabel=_format_label(y))
    axes.set_title(_escape_text(title), fontsize="medium")


def _select_sections(dataset: xr.Dataset) -> list[dict[str, int]]:
    """Return the planes through the optimal bin of a 3D `dataset`, or one empty selection for a 2D one."""
    optimum = find_optimal_bin(dataset)
    return [
        {name: optimum[name] for name in names} for names in itertools.combinations(reversed(optimum), len(optimum) - 2)
    ]


def _format_section(dataset: xr.Dataset, section: dict[str, int]) -> list[str]:
    return [f"{name} = {dataset[name].values[index]:.4g}" for name, index in section.items()]


def _format_row_labels(dataset: xr.Dataset) -> list[str]:
    """Join the text columns of each row into a label."""
    texts: list[Any] = [values.values for values in dataset.variables.values() if values.dtype.kind in "OUT"]
    return [", ".join(_escape_text(cell) for cell in cells if cell) for cells in zip(*texts, strict=True)]


def draw_bars(dataset: xr.Dataset, column: str, labels: list[str], axes: Axes) -> None:
    values, errors = dataset[column].values, _get_errors(dataset, column)
    rows = np.sort(np.argsort(-abs(values))[:_MAX_BAR_COUNT])
    axes.barh(range(len(rows)), values[rows], xerr=None if errors is None else 2 * errors[rows], height=0.6)
    if errors is not None:  # the rows may differ in scale, so the bars alone may not be legible
        labels = [f"{label}: {v:.5g} ± {e:.2g}" for label, v, e in zip(labels, values, errors, strict=True)]
    axes.set_yticks(range(len(rows)), [labels[row] for row in rows], fontsize="small" if len(rows) < 16 else "x-small")
    label_suffix = f", the largest {len(rows)} of {len(values)}" * (len(rows) < len(values))
    axes.set(xlabel=_format_label(dataset[column]) + label_suffix, ylim=(len(rows) - 0.5, -0.5))


def _draw_points(dataset: xr.Dataset, column: str, axes: Axes) -> None:
    """Plot `column` against an integer index, such as the pattern or site number."""
    (name,), values, errors = dataset[column].dims, dataset[column].values, _get_errors(dataset, column)
    indices, is_dense = dataset[name].values, len(values) > _MAX_VECTOR_POINTS
    error_bars = None if errors is None else 2 * errors
    axes.errorbar(indices, values, error_bars, fmt="o" if len(values) < 100 else ".", markersize=4, rasterized=is_dense)
    axes.xaxis.set_major_locator(MaxNLocator(2 * MAX_TICK_COUNT, integer=True, min_n_ticks=1))
    axes.ticklabel_format(useOffset=False)
    axes.set(xlabel=str(name), ylabel=_format_label(dataset[column]))


def _draw_matrix(bonds: xr.Dataset, axes: Axes) -> None:
    first, second = bonds["i"].values, bonds["j"].values
    matrix = np.full((int(second.max()) + 1,) * 2, np.nan)
    matrix[first, second] = matrix[second, first] = bonds["coupling"].values
    image = axes.imshow(matrix, _COLOUR_MAPS[DIFFERENCE_COLUMN], CenteredNorm(), interpolation="none")
    axes.figure.colorbar(image, label="coupling", ticks=MaxNLocator(MAX_TICK_COUNT))
    axes.set(xlabel="site", ylabel="site")


def _set_log_scale(axes: Axes, axis_name: str, values: Array) -> None:
    """Set a log scale with plain labels: Matplotlib's default formula labels take most of the rendering time."""
    if (decades := math.log10(np.nanmax(values) / np.nanmin(values))) < _MIN_DECADES:
        return
    axes.set(**{f"{axis_name}scale": "log"})
    axis = getattr(axes, f"{axis_name}axis")
    axis.set_major_locator(LogLocator(subs=(1,) if decades > 2 else (1, 2, 5), numticks=7))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}".replace("e+0", "e").replace("e+", "e")))


def _draw_history(history: xr.Dataset, column: str, axes: Axes) -> None:
    steps, values = history["steps"].values.astype(float), history[column].values.astype(float)
    axes.plot(steps, values, linewidth=1.3, marker="." if np.isfinite(values).sum() < 60 else "")
    if (errors := history.get(f"{column}_error")) is not None:
        axes.fill_between(steps, values - 2 * errors.values, values + 2 * errors.values, alpha=0.3, linewidth=0)
    axes.ticklabel_format(useOffset=False)
    target = history[column].attrs.get("target")
    # Only a scheduled method's rows are evenly spaced in steps.
    if column in _LOG_SCALE_METRICS or np.median(steps) < steps[-1] / 2.5:
        _set_log_scale(axes, "x", steps)
    if column in _LOG_SCALE_METRICS and np.nanmin(values) > 0:
        _set_log_scale(axes, "y", np.append(values, target or []))
    if target:
        axes.axhline(target, color="grey", linestyle="--", linewidth=1)
        axes.annotate("target", (0.02, target), (0, 3), axes.get_yaxis_transform(), "offset points", color="grey")
        axes.set_ymargin(0.1)
    axes.set(
        xlabel="steps",
        ylabel=_format_label(history[column].rename(_COLUMN_LABELS.get(column, column.replace("_", " ")))),
    )


def _assign_thermal_units(thermo: xr.Dataset) -> xr.Dataset:
    thermo, energy = thermo.copy(), thermo.attrs.get("units", "energy units")
    temperature = MOLECULAR_UNITS.temperature if energy == MOLECULAR_UNITS.energy else f"kT, in {energy}"
    for name, units in {"temperature": temperature, "energy": energy, "heat_capacity": "k_B"}.items():
        if name in thermo.variables:
            thermo[name].attrs.setdefault("units", units)
    return thermo


def _create_grid_panels(dataset: xr.Dataset, column: str) -> list[Panel]:
    if len(dataset.dims) == 1:
        return [partial(_draw_curve, dataset, column)]
    scale = create_colour_scale(_get_plot_values(dataset, column), column)
    return [
        partial(_draw_map, dataset.isel(section), column, title="".join(_format_section(dataset, section)), scale=scale)
        for section in _select_sections(dataset)
    ]


def create_panels(dataset: xr.Dataset, column: str | None = None) -> list[Panel]:
    """Return the panels of `column`, or by default those of the main columns of `dataset`."""
    if is_profile_table(dataset):
        return [panel for profile in split_profiles(dataset) for panel in create_panels(profile, column)]
    numeric = get_numeric_columns(dataset)
    if column is not None and column not in numeric:
        raise InputError(f"cannot plot {column!r}; the columns are {', '.join(numeric)}")
    if is_grid(dataset):
        return _create_grid_panels(dataset, column or get_main_column(dataset))
    columns = [column] if column else get_value_columns(dataset)
    if "assessment" in dataset.dims:
        return [partial(_draw_history, dataset, name) for name in columns if np.isfinite(dataset[name]).any()]
    if "temperature" in dataset.dims:
        return [partial(_draw_curve, _assign_thermal_units(dataset), name) for name in columns]
    if "bond" in dataset.dims:
        return [partial(_draw_matrix, dataset)]
    if "units" in dataset.attrs:
        dataset = dataset.assign({numeric[0]: dataset[numeric[0]].assign_attrs(units=dataset.attrs["units"])})
    columns = [name for name in columns if dataset[name].ndim == 1]
    if labels := _format_row_labels(dataset):
        return [partial(draw_bars, dataset, columns[0], labels)]
    with_errors = [name for name in columns if _get_errors(dataset, name) is not None]
    return [partial(_draw_points, dataset, name) for name in with_errors or columns[:1]]


def _draw_time_series(series: Sequence[xr.Dataset], column: str, axes: Axes, legend: bool) -> None:
    (name,) = series[-1].dims
    for dataset, colour_fraction in zip(series, np.linspace(0, 0.9, len(series))[::-1], strict=True):
        style = {"color": matplotlib.colormaps["viridis"](colour_fraction), "label": f"{dataset.attrs['steps']:.2g}"}
        _draw_line(axes, dataset[name].values, _get_plot_values(dataset, column), **style)
    _set_x_axis(axes, series[-1][name])
    axes.set_ylabel(_format_label(series[-1][column]))
    if legend:
        axes.legend(title="steps", fontsize="x-small", title_fontsize="x-small", ncols=2)


def _draw_overlay(curves: Sequence[xr.Dataset], column: str, axes: Axes) -> None:
    for curve in curves:
        size = curve[column].size
        _draw_line(axes, (np.arange(size) + 0.5) / size, _get_plot_values(curve, column))
    if len(curves) <= _MAX_LEGEND_ENTRIES:  # with more curves, the colours repeat
        axes.legend(
            axes.lines, [_escape_text(*curve.dims) for curve in curves], fontsize="x-small", ncols=4, loc="upper left"
        )
    axes.set(xlabel=f"position in the range of each of the {len(curves)} CVs", ylabel=_format_label(curves[0][column]))
    axes.set(xlim=(0, 1), ylim=(0, 1.2 * axes.get_ylim()[1]))


def create_overlay_panels(surfaces: Sequence[xr.Dataset], column: str) -> list[Panel]:
    """Return the panels of a single surface, or one panel that overlays several profiles."""
    return create_panels(surfaces[0], column) if len(surfaces) == 1 else [partial(_draw_overlay, surfaces, column)]


def create_time_series_panels(series_list: Sequence[Sequence[xr.Dataset]], column: str) -> list[Panel]:
    """`series_list` has a time series per profile, or one for the surface. Curves are overlaid; maps are tiled."""
    series = series_list[0]
    if not series:
        return []
    if len((last := series[-1]).dims) == 1:
        return [partial(_draw_time_series, curves, column, legend=curves is series) for curves in series_list]
    section = _select_sections(last)[0]
    scale = create_colour_scale(
        np.stack([_get_plot_values(dataset.isel(section), column) for dataset in series]), column
    )
    titles = [", ".join([f"{dataset.attrs['steps']:.2g} steps", *_format_section(last, section)]) for dataset in series]
    return [
        partial(_draw_map, dataset.isel(section), column, title=title, scale=scale)
        for dataset, title in zip(series, titles, strict=True)
    ]
