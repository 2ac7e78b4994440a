"""Sums of weights that are stored as logarithms."""

import numpy as np
from scipy.special import logsumexp

from raysample.arrays import Array


def compute_log_sum(logs: Array) -> Array:
    """Return ln Σ exp(`logs`) over the last axis. NaN represents a zero term or a zero sum."""
    sums = logsumexp(np.where(np.isfinite(logs), logs, -np.inf), -1)
    return np.where(sums > -np.inf, sums, np.nan)
