"""The terminal version of the live page. It reads the store, so it plots the latest checkpoint."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from rich.columns import Columns
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from raysample.analysis.results import Results
from raysample.analysis.shapes import find_optimal_bin, get_main_column
from raysample.arrays import Array
from raysample.monitoring.convergence_summary import summarize_convergence
from raysample.monitoring.status_rows import ACTOR_COLUMNS, format_actor_rows, format_actors_title, format_status_rows
from raysample.plotting.charts import get_main_surfaces, get_progress_columns
from raysample.plotting.plots import create_colour_scale
from raysample.storage.checkpoint import Checkpoint
from raysample.storage.runs import RunStore

_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH, _MAP_WIDTH, _MAP_HEIGHT = 36, 24, 16
_MAX_PROFILES = 8


def _resample_axis(values: Array, size: int, axis: int = 0) -> Array:
    return np.asarray(values.take(((np.arange(size) + 0.5) * values.shape[axis] / size).astype(int), axis))


def _normalize_range(values: Array) -> Array:
    """Scale `values` linearly to the range 0 to 1. NaN values remain NaN."""
    finite_values = values[np.isfinite(values)]
    return (values - finite_values.min()) / (np.ptp(finite_values) or 1) if finite_values.size else values


def _format_range(values: Array) -> str:
    finite_values = values[np.isfinite(values)]
    return f"{finite_values.min():.3g} to {finite_values.max():.3g}" if finite_values.size else "no data"


def _render_curve(label: str, values: Array, logarithmic: bool = False) -> Text:
    fractions = _normalize_range(
        _resample_axis(np.log(np.maximum(values, 1e-300)) if logarithmic else values, _CURVE_WIDTH)
    )
    bars = "".join(
        _BARS[round(fraction * (len(_BARS) - 1))] if np.isfinite(fraction) else " " for fraction in fractions
    )
    return Text.assemble((bars, "cyan"), f" {label}: {_format_range(values)}")


def _render_map(column: str, values: Array) -> Text:
    """Each character shows two vertically adjacent bins."""
    fractions = create_colour_scale(values, column)(
        _resample_axis(_resample_axis(values, _MAP_WIDTH), _MAP_HEIGHT, 1).T[::-1]
    )
    colours = colormaps["viridis"](fractions, bytes=True)
    names = [[f"rgb({r},{g},{b})" if alpha else "black" for r, g, b, alpha in row] for row in colours]
    text = Text(f"{column}\n{_format_range(values)}")
    for upper, lower in zip(names[::2], names[1::2], strict=True):
        text.append("\n").append_tokens(("▀", f"{top} on {bottom}") for top, bottom in zip(upper, lower, strict=True))
    return text


def _render_surface(dataset: xr.Dataset) -> Iterator[RenderableType]:
    column = get_main_column(dataset)
    plane = dataset.isel(dict(list(find_optimal_bin(dataset).items())[2:]))
    plane["count"] = plane["count"].where(plane["count"] > 0)
    columns = {name: plane[name].values for name in (column, "error", "count")}
    yield Text(f"along {' and '.join(map(str, plane[column].dims))}")
    if len(plane.dims) == 1:
        yield from (_render_curve(label, values) for label, values in columns.items())
    else:
        yield Columns([_render_map(label, values) for label, values in columns.items()])


def render_plots(checkpoint: Checkpoint) -> Group:
    if not checkpoint.history:
        return Group(Text("Plots come with the first checkpoint.", "dim"))
    results = Results(checkpoint)
    surfaces = get_main_surfaces(results)
    if len(surfaces) == 1:
        renderables = list(_render_surface(surfaces[0]))
    else:
        renderables = [
            _render_curve(str(*surface.dims), surface[get_main_column(surface)].values)
            for surface in surfaces[:_MAX_PROFILES]
        ]
    if len(surfaces) > _MAX_PROFILES:
        renderables.append(Text(f"and {len(surfaces) - _MAX_PROFILES} more CVs", "dim"))
    if not surfaces and checkpoint.estimate:
        means = results.observables()
        rows = zip(means["name"].values, means["mean"].values, means["error"].values, strict=True)
        renderables += [Text(f"{name}: {mean:.5g} ± {error:.2g}") for name, mean, error in rows]
    history = results.history()
    for name in get_progress_columns(checkpoint):
        label = f"{name.replace('_', ' ')} over the run"
        renderables.append(_render_curve(label, history[name].values, logarithmic=name == "error"))
    return Group(Text(f"At the checkpoint of step {checkpoint.status['steps']:.3g}", "bold"), *renderables)


def render_screen(name: str, status: dict[str, Any], plots: RenderableType) -> Group:
    summary = summarize_convergence(status)
    actors = Table(*ACTOR_COLUMNS, title=format_actors_title(status), title_justify="left", box=None, pad_edge=False)
    for row in format_actor_rows(status):
        actors.add_row(*map(Text, row))
    cells = [Text.assemble((f"{key} ", "dim"), value) for key, value in format_status_rows(status).items()]
    heading = [Text(f"{name}: {summary.headline}", "bold"), *map(Text, summary.reasons)]
    return Group(*heading, Columns(cells, padding=(0, 3)), Text(), plots, Text(), actors if actors.rows else Text())


def watch_run(store: RunStore) -> dict[str, Any]:
    """Display the status until the run ends, and return the final status."""
    plotted_step, plots = None, Group()
    with Live(console=Console(stderr=True), transient=True, auto_refresh=False) as live:
        while (status := store.read_status())["state"] == "running":
            if status["checkpoint_steps"] != plotted_step:
                plotted_step, plots = status["checkpoint_steps"], render_plots(store.load_checkpoint(with_server=False))
            live.update(render_screen(store.location, status, plots), refresh=True)
            time.sleep(1)
    return status
