"""Formats a run's status: redrawn in place on a terminal, and as plain lines elsewhere."""

import math
import sys
import time
from types import TracebackType
from typing import Any

from raysample.rates import RateEstimator

_PLAIN_LINE_SECONDS = 2.0
_DAY_SECONDS = 86_400
_FRACTION_METRICS = "coverage", "progress", "best_share"


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.2f} s" if 0 < seconds < 0.1 else f"{seconds:.1f} s"
    if seconds > 3 * _DAY_SECONDS:
        return f"{seconds / _DAY_SECONDS:.0f} days" if seconds < 365 * _DAY_SECONDS else "over a year"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def has_scheduled_method(status: dict[str, Any]) -> bool:
    """Return whether the run's method follows a schedule, and so has no bin coverage and no target error."""
    return "lowest_energy" in status.get("measures", ())


def _format_error(status: dict[str, Any]) -> str:
    return "-" if status["error"] is None else f"{status['error']:.3g}"


def format_metric(name: str, value: float) -> str:
    if name in _FRACTION_METRICS:
        return f"{value:.1%}"
    return f"{value + 0.0:.{6 if name.endswith('energy') else 4 if isinstance(value, int) else 3}g}"


def _format_method_status(status: dict[str, Any]) -> list[str]:
    if not has_scheduled_method(status):
        return [f"coverage {status['coverage']:.0%}", f"error {_format_error(status)}"]
    metrics = status["measures"]
    names = ("lesson", "lowest_overlap") if "lesson" in metrics else ("temperature", "lowest_energy")
    return [f"{name.replace('_', ' ')} {format_metric(name, metrics[name])}" for name in names if name in metrics]


def estimate_remaining_seconds(status: dict[str, Any], rate: float) -> float:
    """Estimate the time until the first stop rule applies, assuming that the error scales as 1 / sqrt(steps)."""
    rules, steps, times = status["stop"], status["steps"], [math.inf]
    if rules["seconds"]:
        times.append(rules["seconds"] - status["sampling_seconds"])
    if rules["steps"] and rate:
        times.append((rules["steps"] - steps) / rate)
    if rules["error"] and status["error"] and rate:
        target_steps = status["assessed_steps"] * (status["error"] / rules["error"]) ** 2
        times += [(target_steps - steps) / rate] if target_steps > steps or not status["doubts"] else []
    if (progress := status.get("measures", {}).get("progress")) and rate and not (rules["seconds"] or rules["steps"]):
        times.append((status["assessed_steps"] / progress - steps) / rate)
    return max(min(times), 0.0)


def format_summary(status: dict[str, Any]) -> str:
    steps, seconds = status["steps"], status["sampling_seconds"]
    lines = {
        "state": status["state"] + (f": {status['message']}" if status["message"] else ""),
        "error": _format_error(status),
        "steps": f"{steps:.3g} in {format_duration(seconds)} ({steps / max(seconds, 1e-9):.3g} a second)",
        "walkers": f"{status['walkers']} in {status['actors']} actor{'s' * (status['actors'] != 1)}",
        "coverage": f"{status['coverage']:.1%} of bins",
        "round trips": str(status["round_trips"]),
    }
    if has_scheduled_method(status):
        del lines["error"], lines["coverage"], lines["round trips"]
        lines["standing"] = ", ".join(_format_method_status(status)) if status["state"] == "running" else ""
    lines |= status.get("summary", {})
    failed_checks = [f"{'not converged':<14}{check}" for check in status["doubts"]]
    return "\n".join([*(f"{name:<14}{text}" for name, text in lines.items() if text), *failed_checks])


class ProgressDisplay:
    """An observer of a run, which writes to standard error."""

    def __init__(self) -> None:
        self._rate = RateEstimator()
        self._start_time = time.monotonic()
        self._next_line_time = self._start_time + _PLAIN_LINE_SECONDS
        self._live: Any = None

    def __enter__(self) -> ProgressDisplay:
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.live import Live

            self._live = Live("starting", console=Console(stderr=True), transient=True, auto_refresh=False)
            self._live.start(refresh=True)
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._live:
            self._live.stop()

    def format_line(self, status: dict[str, Any]) -> str:
        steps = status["steps"]
        rate = self._rate.update_rate(status["sampling_seconds"], steps)
        if not status["actors"]:
            return "starting the actors"
        remaining = estimate_remaining_seconds(status, rate)
        fields = [f"{steps:.3g} steps", f"{rate:.3g} steps/s", *_format_method_status(status)]
        fields.append(f"time left {format_duration(remaining) if math.isfinite(remaining) else 'unknown'}")
        return " | ".join(fields + ([] if has_scheduled_method(status) else status["doubts"][:1]))

    def __call__(self, status: dict[str, Any]) -> None:
        line, now = self.format_line(status), time.monotonic()
        if self._live:
            from rich.text import Text

            self._live.update(Text(line), refresh=True)
        elif now >= self._next_line_time:  # the interval grows, so that a long run's log stays short
            self._next_line_time = now + min(max((now - self._start_time) / 10, _PLAIN_LINE_SECONDS), 60)
            print(line, file=sys.stderr, flush=True)
