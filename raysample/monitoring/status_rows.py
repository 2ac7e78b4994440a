"""A status as rows of text, for the pages and the terminal."""

import math
import time
from typing import Any

from raysample.progress import estimate_remaining_seconds, format_duration, format_metric, has_scheduled_method

ACTOR_COLUMNS = "actor", "node", "steps", "steps a second", "last heard", "biases behind"


def format_status_rows(status: dict[str, Any]) -> dict[str, str]:
    seconds, is_live = status["sampling_seconds"], status["state"] == "running" and "wanted_actors" in status
    rate = status["steps_per_second"] if is_live else status["steps"] / max(seconds, 1e-9)
    rows = {
        "steps": f"{status['steps']:.3g}",
        "steps a second": f"{rate:.3g}",
        "sampling time": format_duration(seconds),
    }
    if is_live:
        remaining = estimate_remaining_seconds(status, rate)
        rows["time left"] = format_duration(remaining) if math.isfinite(remaining) else "unknown"
    if status["error"] is not None and not has_scheduled_method(status):
        rows |= {"error": f"{status['error']:.3g}", "round trips": f"{status['round_trips']:,}"}
    metrics = dict(status["measures"])
    errors = {name: metrics.pop(f"{name}_error") for name in list(metrics) if f"{name}_error" in metrics}
    for name, value in metrics.items():
        if name != "error":
            rows[name.replace("_", " ")] = format_metric(name, value) + (
                f" ± {errors[name]:.1g}" if name in errors else ""
            )
    rows["actors"] = f"{status['actors']} of {status['wanted_actors']}" if is_live else str(status["actors"])
    rows |= {"walkers": f"{status['walkers']:,}", "restarts": str(status["restarts"])}
    if is_live:
        age = format_duration(max(time.time() - status["checkpoint_time"], 0))
        rows["last checkpoint"] = f"{age} ago" if status["checkpoint_steps"] else "none yet"
    return rows


def format_actor_rows(status: dict[str, Any]) -> list[tuple[str, ...]]:
    return [
        (
            str(actor["actor"]),
            actor["node"],
            f"{actor['steps']:.3g}",
            f"{actor['steps_per_second']:.3g}",
            f"{format_duration(actor['silent_seconds'])} ago",
            str(actor["biases_behind"]),
        )
        for actor in status.get("slowest_actors", ())
    ]


def format_actors_title(status: dict[str, Any]) -> str:
    row_count = len(status.get("slowest_actors", ()))
    return "Actors" if row_count >= status["actors"] else f"The {row_count} slowest of {status['actors']:,} actors"
