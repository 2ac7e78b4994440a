"""A run's estimate, in a form that can be read without its model or method."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.space.grid import Axis, Grid

# Single precision rounds the edges of bins and the weights by about this much.
ROUNDING_ERROR = 1e-5


@dataclass(frozen=True)
class Profile:
    """The distribution of a CV that is not on the grid."""

    axis: Axis
    log_weight: Array
    bin_counts: Array


@dataclass(frozen=True)
class Estimate:
    """Arrays start with an axis of replicates: the estimate from all walkers, then one without each walker group.

    `compute_error` gives the jackknife error of any function of the replicates. A bin without data is NaN.
    """

    kind: Literal["entropy", "free_energy"]
    grid: Grid
    temperature: float | None
    group_fractions: Array  # of the samples, in each group
    log_weight: Array  # (replicate, bin): ln of the bin's states, or of its probability
    bin_counts: Array  # (bin,)
    bias: Array | None = None  # (bin,): the latest bias potential at each centre, in kT
    averages: Arrays = field(default_factory=dict)  # (replicate,), at `temperature`
    profiles: list[Profile] = field(default_factory=list)
    states: Arrays = field(default_factory=dict)  # the columns of a weighted sample of states
    # For reweighting an entropy to a temperature. d is the distance from the energy bin's centre, in bins.
    energy_axis: int | None = None
    moments: Array | None = None  # (replicate, bin, 3): the means of d, d² and d³
    means: Arrays = field(default_factory=dict)  # (replicate, bin, 2): of a quantity, and of it times d
    open_ends: list[tuple[bool, bool]] = field(default_factory=list)  # whether states may lie past each axis's ends
    is_equilibrated: bool = False  # whether the walkers had stopped visiting new bins
    is_absolute: bool = False  # whether the entropy has no free constant
    systematic_error: float = 0.0  # of each logarithm; common to all replicates, so the jackknife omits it
    systematic_average_errors: dict[str, float] = field(default_factory=dict)
    # For tensor ABF, which has no grid: the number of biased `profiles`, and the terms and joint histograms.
    biased_profile_count: int = 0
    tensor: Arrays = field(default_factory=dict)

    @property
    def is_binned(self) -> bool:
        return bool(self.grid.axes or self.biased_profile_count)

    def compute_error(self, replicates: Array) -> Array:
        """Return the standard error of `replicates[0]`, widened by Student's t since the variance is estimated."""
        group_count = len(self.group_fractions)
        return compute_jackknife_error(replicates, self.group_fractions) * math.sqrt(
            max(group_count - 1, 1) / max(group_count - 3, 1)
        )

    def compute_window_mask(self, log_weight: Array, window: float) -> Array:
        """Return a mask of the bins within `window` of the maximum, which fix the free constant and the run's error."""
        max_log_weight = np.max(log_weight[0], initial=-np.inf, where=np.isfinite(log_weight[0]))
        return np.asarray(log_weight[0] >= max_log_weight - window)

    def compute_log_error(self, log_weight: Array, window: float) -> Array:
        covered = self.compute_window_mask(log_weight, window)
        if not covered.any():
            return np.full(log_weight.shape[1:], np.nan)
        sampling_error = self.compute_error(log_weight - log_weight[:, covered].mean(1, keepdims=True))
        return np.asarray(np.hypot(sampling_error, math.hypot(ROUNDING_ERROR, self.systematic_error)))

    def compute_difference_error(self, log_ratios: Array) -> Array:
        """Return the error of the difference between the logarithms of two regions' weights."""
        return np.asarray(np.hypot(self.compute_error(log_ratios), math.sqrt(2) * self.systematic_error))

    def compute_main_result(self, window: float) -> Array:
        """Return, by (replicate, value), the values whose errors `stop.error` limits, in their own units."""
        if not self.is_binned:
            return np.stack(list(self.averages.values()), 1)
        surfaces = [profile.log_weight for profile in self.profiles[: self.biased_profile_count]] or [self.log_weight]
        covered = [
            logs[:, self.compute_window_mask(logs, np.inf if self.kind == "entropy" else window)] for logs in surfaces
        ]
        return np.hstack([(logs - logs.mean(1, keepdims=True)) * (self.temperature or 1.0) for logs in covered])

    def truncate_replicates(self, count: int) -> Estimate:
        return replace(
            self,
            log_weight=self.log_weight[:count],
            averages={name: values[:count] for name, values in self.averages.items()},
            profiles=[replace(profile, log_weight=profile.log_weight[:count]) for profile in self.profiles],
            moments=None if self.moments is None else self.moments[:count],
            means={name: values[:count] for name, values in self.means.items()},
        )


def compute_jackknife_error(replicates: Array, group_fractions: Array) -> Array:
    if len(group_fractions) < 2:
        return np.full(replicates.shape[1:], np.nan)
    deviations = replicates[1 : 1 + len(group_fractions)] - replicates[0]
    return np.asarray(np.sqrt(np.tensordot(1 - group_fractions, deviations**2, 1)))


def compute_logs(sums: Array) -> Array:
    """Return ln of (replicate, bin) `sums`. A bin that only one group sampled is uncertain by a factor of e."""
    logs = np.log(sums, out=np.full(sums.shape, np.nan), where=sums > 1e-12 * sums[0])
    return np.asarray(np.where(np.isnan(logs), logs[0] - 1, logs))


def divide_sums(sums: Array, weights: Array) -> Array:
    """Return means from (replicate, bin) `sums`. A replicate without weight in a bin takes the overall mean."""
    means = np.divide(sums, weights, out=np.full(sums.shape, np.nan), where=weights > 1e-12 * weights[0])
    return np.asarray(np.where(np.isnan(means), means[0], means))
