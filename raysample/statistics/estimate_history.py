"""A bounded series of a run's earlier estimates, to show its surface over time."""

import math
from typing import Any

import numpy as np

from raysample.statistics.estimate import Estimate

MAX_HISTORY_LENGTH = 8
EstimateRecord = dict[str, Any]  # "steps", "seconds", and "log_weights": that of the grid, then that of each profile


def extend_estimate_history(
    series: list[EstimateRecord], estimate: Estimate | None, steps: int, seconds: float
) -> list[EstimateRecord]:
    """Append `estimate` to `series`. Subsampling retains the first record, and evens the spacing in ln(steps)."""
    if estimate is None or (series and steps <= series[-1]["steps"]):
        return series
    replicates = estimate.log_weight, *(profile.log_weight for profile in estimate.profiles)
    log_weights = [log_weight[0].astype(np.float32) for log_weight in replicates]
    series = [*series, {"steps": steps, "seconds": seconds, "log_weights": log_weights}]
    if len(series) > MAX_HISTORY_LENGTH:
        times = [math.log(record["steps"]) for record in series]
        del series[min(range(1, len(series) - 1), key=lambda index: times[index + 1] - times[index - 1])]
    return series
