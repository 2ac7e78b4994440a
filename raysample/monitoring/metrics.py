"""A run's status as Prometheus metrics. The number of series is independent of the number of actors."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

# Each metric's key in the status, and its help text.
_COUNTERS = {
    "steps": ("steps", "Walker steps merged."),
    "sampling_seconds": ("sampling_seconds", "Wall time spent sampling."),
    "round_trips": ("round_trips", "Round trips of the slowest CV."),
    "tallies": ("tallies", "Tallies merged."),
    "dropped_tallies": ("dropped_tallies", "Tallies dropped as duplicates, or as those of a replaced actor."),
    "restarts": ("restarts", "Actors and bias servers that were replaced."),
    "merge_seconds": ("merge_seconds", "CPU time of the bias server in merging tallies."),
    "fit_seconds": ("fit_seconds", "CPU time of the bias server in refitting the bias."),
    "assessment_seconds": ("assessment_seconds", "CPU time of the bias server in estimating the result and its error."),
}
_GAUGES = {
    "steps_per_second": ("steps_per_second", "Walker steps merged a second, over the last few seconds."),
    "error": ("error", "RMS standard error of the main result, in its units."),
    "target_error": ("target_error", "The error at which the run stops."),
    "doubts": ("doubts", "Checks of convergence that fail."),
    "coverage": ("coverage", "Fraction of the bins with samples."),
    "flatness": ("flatness", "Lowest count of a visited bin, over the mean."),
    "acceptance": ("acceptance", "Fraction of the moves accepted."),
    "drift": ("drift", "Difference between early and late samples, in standard errors."),
    "tensor_rank": ("rank", "Terms in the tensor bias."),
    "tensor_residual": ("residual", "Residual of the tensor fit."),
    "bias_version": ("bias_version", "Refits of the bias."),
    "bias_age_seconds": ("bias_age_seconds", "Time since the last refit."),
    "shortest_chunk_seconds": ("shortest_chunk_seconds", "Minimum sampling time of an actor between tallies."),
    "actors": ("actors", "Walker actors that are sampling."),
    "wanted_actors": ("wanted_actors", "Walker actors that should be sampling."),
    "walkers": ("walkers", "Walkers in the actors that are sampling."),
    "checkpoint_age_seconds": ("checkpoint_age", "Time since the last checkpoint, or since the driver started."),
    "checkpoint_interval_seconds": ("checkpoint_seconds", "The setting run.checkpoint_seconds."),
}


class RunMetrics(Collector):
    """A gauge is NaN while the run has no value for it."""

    def __init__(self, name: str, labels: dict[str, str], get_status: Callable[[], dict[str, Any]]) -> None:
        self._name, self._labels, self._get_status = name, labels, get_status

    def collect(self) -> Iterator[Metric]:
        status = self._get_status()
        values = status["measures"] | status | {"doubts": len(status["doubts"])}
        values["coverage"] = status["measures"].get("coverage")
        values["target_error"] = status["stop"]["error"] or None
        values["checkpoint_age"] = time.time() - status.get("checkpoint_time", math.nan)
        yield InfoMetricFamily("raysample_run", "Method, model and version.", {"run": self._name} | self._labels)
        for cls, table, default in ((CounterMetricFamily, _COUNTERS, 0.0), (GaugeMetricFamily, _GAUGES, math.nan)):
            for name, (key, help_text) in table.items():
                family = cls(f"raysample_{name}", help_text, labels=["run"])
                family.add_metric([self._name], default if values.get(key) is None else values[key])
                yield family
        extra_gauge = GaugeMetricFamily(
            "raysample_measure", "The other columns of the history.", labels=["run", "name"]
        )
        for key in sorted(status["measures"].keys() - {key for key, _ in _GAUGES.values()}):
            extra_gauge.add_metric([self._name, key], status["measures"][key])
        yield extra_gauge
