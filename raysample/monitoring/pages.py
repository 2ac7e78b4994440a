"""The HTML that the live page and the report share."""

import base64
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from raysample.monitoring.convergence_summary import summarize_convergence
from raysample.monitoring.status_rows import ACTOR_COLUMNS, format_actor_rows, format_actors_title, format_status_rows
from raysample.plotting.charts import Chart
from raysample.plotting.figures import create_figure, render_figure

_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, auto_reload=False
)
_TEMPLATES.globals |= {
    "summarize_convergence": summarize_convergence,
    "format_status_rows": format_status_rows,
    "format_actor_rows": format_actor_rows,
    "format_actors_title": format_actors_title,
    "ACTOR_COLUMNS": ACTOR_COLUMNS,
}


class EmbeddedChart(NamedTuple):
    title: str
    source: str
    wide: bool

    @classmethod
    def from_chart(cls, chart: Chart, quick: bool = False) -> EmbeddedChart:
        svg = base64.b64encode(render_figure(create_figure(chart.panels, quick), "svg")).decode()
        return cls(chart.title, f"data:image/svg+xml;base64,{svg}", len(chart.panels) > 1)


def sanitize_location(location: str) -> str:
    """Replace the characters that cannot be encoded, since a directory name need not be valid UTF-8."""
    return location.encode(errors="replace").decode()


def render_template(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{template}.html").render(values)
