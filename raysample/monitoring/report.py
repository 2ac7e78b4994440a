"""A self-contained HTML report of a run's results and convergence. It has no script and no external resources."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path

import tomli_w
import xarray as xr

from raysample.analysis.shapes import get_main_column
from raysample.formats.csv import convert_to_frame
from raysample.monitoring.pages import EmbeddedChart, render_template, sanitize_location
from raysample.plotting.charts import Charts
from raysample.plotting.figures import create_figure, save_figure
from raysample.storage.checkpoint import Checkpoint

_MAX_ROWS, _MAX_SITES = 40, 1024
_MAX_FILE_LENGTH = 20_000  # characters


def _format_table(dataset: xr.Dataset) -> dict[str, object]:
    if "site" in dataset.dims:  # a discrete model's state
        sites = " ".join(map(str, dataset["s"].values[:_MAX_SITES])) + " …" * (dataset.sizes["site"] > _MAX_SITES)
        dataset = dataset.assign(s=sites)
    frame = convert_to_frame(dataset)
    if len(frame) == 1 and frame.shape[1] > 6:
        frame = frame.melt(var_name="name")
    rows = frame.head(_MAX_ROWS).itertuples(index=False)
    cells = [[f"{cell:.6g}".replace("nan", "") if isinstance(cell, float) else cell for cell in row] for row in rows]
    units = {name: f" ({values.attrs['units']})" for name, values in dataset.items() if "units" in values.attrs}
    if "units" in dataset.attrs:
        units[get_main_column(dataset)] = f" ({dataset.attrs['units']})"
    columns = [f"{name}{units.get(name, '')}" for name in frame.columns]
    return {"columns": columns, "rows": cells, "omitted_count": len(frame) - len(cells)}


@contextmanager
def _capture_warnings() -> Iterator[list[logging.LogRecord]]:
    """Capture the warnings that the exports log, so that the report can include them."""
    handler, log = BufferingHandler(capacity=10**6), logging.getLogger("raysample.analysis")
    log.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        log.removeHandler(handler)


def render_report(location: str, checkpoint: Checkpoint) -> str:
    with _capture_warnings() as warnings:
        charts = Charts(checkpoint)
        all_charts, tables = charts.create_all_charts(), charts.create_tables()
    return render_template(
        "report",
        name=sanitize_location(location),
        status=checkpoint.status,
        charts=[EmbeddedChart.from_chart(chart) for chart in all_charts],
        warnings=dict.fromkeys(record.getMessage() for record in warnings),
        tables={title: _format_table(dataset) for title, dataset in tables.items()},
        config=tomli_w.dumps(checkpoint.config, multiline_strings=True),
        files={file: text if len(text) <= _MAX_FILE_LENGTH else None for file, text in checkpoint.files.items()},
    )


def save_plots(checkpoint: Checkpoint, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for chart in Charts(checkpoint).create_all_charts():
        figure = create_figure(chart.panels)
        for suffix in "png", "svg":
            save_figure(figure, output_directory / f"{chart.name}.{suffix}")
