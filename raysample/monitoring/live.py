"""The content of the live page. Charts are rendered only on request, and within a CPU time budget."""

import threading
import time
from typing import Any, Protocol

from raysample.monitoring.pages import EmbeddedChart, render_template
from raysample.plotting.charts import Charts
from raysample.storage.checkpoint import Checkpoint

POLL_SECONDS = 2.0
_RENDER_BUDGET = 0.01  # a fraction of wall time. On threads, rendering also blocks every walker through the GIL.


class MonitoredRun(Protocol):
    @property
    def status(self) -> dict[str, Any]: ...

    def get_latest_results(self) -> Checkpoint: ...


class LivePage:
    def __init__(self, name: str, run: MonitoredRun) -> None:
        self._name, self._run = name, run
        self._render_lock = threading.Lock()
        self._rendered: tuple[int, list[EmbeddedChart]] = 0, []  # the step count, and the charts rendered at it
        self._next_render = 0.0
        self._has_ended = False
        self._last_request_time = -float("inf")
        self._final_update_sent = threading.Event()

    def _render_charts(self) -> tuple[int, list[EmbeddedChart]]:
        with self._render_lock:
            status = self._run.status
            if status["assessed_steps"] != self._rendered[0] and (
                self._has_ended or time.monotonic() > self._next_render
            ):
                start = time.thread_time()
                charts = Charts(self._run.get_latest_results()).create_main_charts()
                self._rendered = (
                    status["assessed_steps"],
                    [EmbeddedChart.from_chart(chart, quick=True) for chart in charts],
                )
                self._next_render = time.monotonic() + (time.thread_time() - start) / _RENDER_BUDGET * bool(charts)
            return self._rendered

    def render_page(self) -> str:
        self._last_request_time = time.monotonic()
        steps, charts = self._render_charts()
        values = {"status": self._run.status, "chart_step": steps, "charts": charts}
        return render_template("live", name=self._name, poll_seconds=POLL_SECONDS, **values)

    def render_update(self, displayed_step: str) -> dict[str, Any]:
        """Return the HTML fragments to replace in a page whose charts are those of step `displayed_step`."""
        self._last_request_time, has_ended = time.monotonic(), self._has_ended
        (steps, charts), status = self._render_charts(), self._run.status
        fragments = {name: render_template(name, status=status) for name in ("standing", "actors")}
        if displayed_step != str(steps):
            fragments["pictures"] = render_template("pictures", charts=charts, chart_step=steps)
        return {"parts": fragments, "shown": steps, "ended": has_ended}

    def acknowledge_final_update(self) -> None:
        self._final_update_sent.set()

    def wait_for_final_update(self) -> None:
        """Wait for an open page to fetch the final status, for at most two poll intervals."""
        self._has_ended = True
        if time.monotonic() < self._last_request_time + 2 * POLL_SECONDS:
            self._final_update_sent.wait(2 * POLL_SECONDS)
