"""Laying out panels as a figure, and saving it."""

import io
import math
import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib.figure

from raysample.errors import InputError
from raysample.plotting.plots import MAX_TICK_COUNT, Panel, draw_bars

_PANEL_INCHES, _SMALL_PANEL_INCHES = (4.8, 3.5), (3.4, 2.5)


class Figure(matplotlib.figure.Figure):
    """Created without pyplot, so that it needs no display and any thread may draw it."""

    def _repr_png_(self) -> bytes:
        return render_figure(self, "png", dpi=110)


def create_figure(panels: Sequence[Panel], quick: bool = False) -> Figure:
    """With `quick`, the margins are fixed, since fitting them to the labels doubles the rendering time."""
    if not panels:
        raise InputError("this result has nothing to plot; export it as a table")
    # The labels of a bar chart have arbitrary lengths, so it needs fitted margins.
    quick = quick and all(getattr(panel, "func", None) is not draw_bars for panel in panels)
    column_count = min(len(panels), 4 if len(panels) > 6 else 3 if len(panels) != 4 else 2)
    row_count = math.ceil(len(panels) / column_count)
    width, height = _PANEL_INCHES if column_count < 4 else _SMALL_PANEL_INCHES
    figure = Figure(figsize=(column_count * width, row_count * height), layout=None if quick else "constrained")
    if quick:
        left, right, bottom, top = 0.9 / width, 0.45 / width, 0.55 / height, 0.3 / height
        spacing = {"wspace": 1 / (1 - left - right) - 1, "hspace": 1 / (1 - bottom - top) - 1}
        figure.subplots_adjust(
            left / column_count, bottom / row_count, 1 - right / column_count, 1 - top / row_count, **spacing
        )
    for index, draw_panel in enumerate(panels, 1):
        axes = figure.add_subplot(row_count, column_count, index)
        axes.locator_params(nbins=MAX_TICK_COUNT)
        draw_panel(axes)
    return figure


def render_figure(figure: Figure, file_format: str, dpi: int = 300) -> bytes:
    """An SVG stores its labels as text, so the viewer supplies the glyphs."""
    file = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        if file_format == "svg":
            warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format=file_format, dpi=dpi)
    return file.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    file_format = path.suffix.lower().removeprefix(".")
    if file_format not in ("png", "svg", "pdf"):
        raise InputError(f"{path}: a plot's name ends in .png, .svg or .pdf")
    path.write_bytes(render_figure(figure, file_format))
