"""Reweighting an entropy to a temperature. Every array starts with the estimate's axis of replicates."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.errors import InputError
from raysample.statistics.estimate import Estimate
from raysample.statistics.log_sums import compute_log_sum

_MAX_TAIL_WEIGHT = 1e-4
_MAX_BIN_WIDTH = 2.0  # in kT; up to this width, the error of two points per bin is below 0.4%
SHARP_LEVEL_VARIANCE = 1e-6  # in squared bins; below it, all states in a bin have the same energy
_SCAN_POINT_COUNT = 240
_MIN_VALID_COUNT = 32
_BISECTION_COUNT = 12


class Ensemble(NamedTuple):
    """The canonical distribution over two points in each bin."""

    temperature: float
    log_weight: Array  # (replicate, bin), normalised
    probability: Array  # (replicate, bin, point), summing to 1
    energy: Array  # (replicate, bin, point)

    def compute_mean(self, values: Array) -> Array:
        return np.asarray((self.probability * values).sum((1, 2)))

    @property
    def heat_capacity(self) -> Array:
        return (
            self.compute_mean((self.energy - self.compute_mean(self.energy)[:, None, None]) ** 2) / self.temperature**2
        )


class _ScanPoint(NamedTuple):
    temperature: float
    failure_reason: str | None
    heat_capacity: float


def _select_informative(points: Iterable[_ScanPoint]) -> Array:
    """Return the temperatures that have no `failure_reason` and a non-negligible heat capacity."""
    valid_points = [point for point in points if not point.failure_reason]
    threshold = 0.02 * max((point.heat_capacity for point in valid_points), default=0.0)
    return np.array([point.temperature for point in valid_points if point.heat_capacity > threshold])


def round_temperatures(temperatures: Array) -> list[float]:
    """Round to four significant digits, or to more if needed to keep the rounding error well below the spacing."""
    spacing = np.diff(np.log(temperatures)).min(initial=1.0)
    digits = max(4, 2 - int(np.floor(np.log10(spacing))))
    return [float(f"{temperature:.{digits}g}") for temperature in temperatures]


class Thermo:
    """Each bin's states are replaced by the two points that have the same first three moments of energy."""

    def __init__(self, estimate: Estimate) -> None:
        if estimate.kind != "entropy" or estimate.energy_axis is None:
            raise InputError("this needs an entropic run that has a CV whose expression is 'energy'")
        self.estimate = estimate
        self.axis = estimate.grid.axes[estimate.energy_axis]
        self.sampled_bins = np.flatnonzero(np.isfinite(estimate.log_weight[0]))
        self._entropy = estimate.log_weight[:, self.sampled_bins]
        self._bins = np.unravel_index(self.sampled_bins, estimate.grid.shape)
        self._energy_bins = self._bins[estimate.energy_axis]
        moments = (
            np.zeros((*self._entropy.shape, 3)) if estimate.moments is None else estimate.moments[:, self.sampled_bins]
        )
        self._mean, second, third = np.moveaxis(moments, -1, 0)
        self._variance = np.maximum(second - self._mean**2, 1e-12)
        midpoint = np.clip((third - 3 * self._mean * second + 2 * self._mean**3) / (2 * self._variance), -0.5, 0.5)
        half_width = np.sqrt(midpoint**2 + self._variance)
        self._has_one_level_per_bin = self.axis.is_discrete or bool(
            self._variance[0].max(initial=0) < SHARP_LEVEL_VARIANCE
        )
        self._offsets = np.stack([midpoint - half_width, midpoint + half_width], -1)  # from the bin's mean, in bins
        self._masses = np.stack([half_width + midpoint, half_width - midpoint], -1) / (2 * half_width[..., None])
        mean_energy = self.axis.centres[self._energy_bins] + self.axis.bin_width * self._mean
        self._energy = mean_energy[..., None] + self.axis.bin_width * self._offsets

    def compute_ensemble(self, temperature: float, row_count: int | None = None) -> Ensemble:
        energy, masses, entropy = (self._energy[:row_count], self._masses[:row_count], self._entropy[:row_count])
        min_energy = energy[..., :1]
        weights = masses * np.exp((min_energy - energy) / temperature)
        log_weight = entropy - min_energy[..., 0] / temperature + np.log(weights.sum(-1))
        log_weight -= compute_log_sum(log_weight)[:, None]
        return Ensemble(temperature, log_weight, weights * (np.exp(log_weight) / weights.sum(-1))[..., None], energy)

    def get_failure_reason(self, ensemble: Ensemble) -> str | None:
        """Return why reweighting to the temperature of `ensemble` is invalid, or None if it is valid."""
        if not self._has_one_level_per_bin and self.axis.bin_width > _MAX_BIN_WIDTH * ensemble.temperature:
            return f"the energy bins, {self.axis.bin_width:g} wide, are too coarse for it"
        estimate, weights = self.estimate, np.exp(ensemble.log_weight[0])
        for axis, bins, open_ends in zip(estimate.grid.axes, self._bins, estimate.open_ends, strict=True):
            marginal, sampled = np.bincount(bins, weights), np.unique(bins)
            for ordered, is_open, side in zip((sampled, sampled[::-1]), open_ends, ("below", "above"), strict=True):
                # After equilibration, an empty margin wider than any interior gap means that no states lie beyond it.
                margin = ordered[0] if side == "below" else axis.bin_count - 1 - ordered[0]
                is_bounded = (
                    estimate.is_equilibrated
                    and not axis.is_discrete
                    and margin > 2 * (np.diff(sampled).max(initial=1) - 1)
                )
                may_extend = not (is_bounded or axis.is_periodic) and (
                    is_open or (margin > 0 and not estimate.is_equilibrated)
                )
                if may_extend and _estimate_tail_weight(marginal[ordered]) > _MAX_TAIL_WEIGHT:
                    return f"its weight reaches {side} the sampled range of {axis.name}"
        return None

    def require_ensemble(self, temperature: float) -> Ensemble:
        if not (np.isfinite(temperature) and temperature > 0):
            raise InputError(f"a temperature must be positive, not {temperature:g}")
        ensemble = self.compute_ensemble(temperature)
        if failure_reason := self.get_failure_reason(ensemble):
            valid = round_temperatures(self.find_valid_temperatures())
            hint = f"; this run covers about {valid[0]:g} to {valid[-1]:g}" if len(valid) else ""
            raise InputError(f"cannot reweight to temperature {temperature:g}: {failure_reason}{hint}")
        return ensemble

    def _scan_temperatures(self, temperatures: Iterable[float]) -> list[_ScanPoint]:
        ensembles = (self.compute_ensemble(temperature, 1) for temperature in temperatures)
        return [
            _ScanPoint(ensemble.temperature, self.get_failure_reason(ensemble), ensemble.heat_capacity[0])
            for ensemble in ensembles
        ]

    def find_valid_temperatures(self) -> Array:
        """Return a scan of the temperatures with valid reweighting and a non-negligible heat capacity."""
        span = self.axis.bin_width * (np.ptp(self._energy_bins) + 1)
        points = self._scan_temperatures(np.geomspace(self.axis.bin_width / 20, span, _SCAN_POINT_COUNT))
        coarse_count = len(_select_informative(points))
        # At a first-order transition the entire valid range can lie between two points of the coarse scan.
        for _ in range(_BISECTION_COUNT):
            brackets = [(low, high) for low, high in pairwise(points) if low.failure_reason != high.failure_reason]
            points += self._scan_temperatures((low.temperature + high.temperature) / 2 for low, high in brackets)
            points.sort(key=lambda point: point.temperature)
        if len(covered := _select_informative(points)) < 2:
            return covered
        scan = np.geomspace(covered[0], covered[-1], max(coarse_count, _MIN_VALID_COUNT))
        return _select_informative(self._scan_temperatures(scan))

    def compute_averages(self, ensemble: Ensemble) -> Arrays:
        columns = {"energy": ensemble.compute_mean(ensemble.energy), "heat_capacity": ensemble.heat_capacity}
        for name, sums in self.estimate.means.items():
            mean, moment = np.moveaxis(sums[:, self.sampled_bins], -1, 0)
            slope = (moment - mean * self._mean) / self._variance * (self._variance > 1e-8)
            columns[name] = ensemble.compute_mean(mean[..., None] + slope[..., None] * self._offsets)
        if "diffusion" in columns:  # eq. (26) of Munakata and Oyama, per unit δT
            columns["cooling_rate"] = columns["diffusion"] / (ensemble.temperature * columns["heat_capacity"])
        return columns

    def find_heat_capacity_peak(self) -> Array | None:
        """Return the temperature of the highest heat-capacity peak in the valid range, or None without a peak."""
        scan = self.find_valid_temperatures()
        for refinement in range(4):
            capacities = np.array([self.compute_ensemble(temperature, 1).heat_capacity[0] for temperature in scan])
            peaks = np.flatnonzero((capacities[1:-1] >= capacities[:-2]) & (capacities[1:-1] > capacities[2:])) + 1
            if not len(peaks):
                return None
            peak = peaks[capacities[peaks].argmax()]
            if refinement < 3:
                scan = np.linspace(scan[peak - 1], scan[peak + 1], 9)
        below, middle, above = (
            self.compute_ensemble(temperature).heat_capacity for temperature in scan[peak - 1 : peak + 2]
        )
        return np.asarray(scan[peak] + (scan[1] - scan[0]) * (below - above) / (2 * (below - 2 * middle + above)))

    def find_double_tangent(self) -> Array | None:
        """Return the temperature at which P(energy) has two equal peaks: 1 / the slope of S's double tangent."""
        levels = np.unique(self._energy_bins)
        entropy = np.stack([compute_log_sum(self._entropy[:, self._energy_bins == level]) for level in levels], 1)
        energy, errors = self.axis.centres[levels], self.estimate.compute_log_error(entropy, np.inf)
        hull = _find_upper_hull(energy, entropy[0])
        hull_gaps = np.interp(energy, energy[hull], entropy[0, hull]) - entropy[0]
        # Require a wide, significant convex region: lattice entropies are irregular near the ground state.
        tangents = [
            (hull_gaps[low:high].max(), low, high)
            for low, high in pairwise(hull)
            if high - low >= 8
            and entropy[0, high] > entropy[0, low]
            and np.median(hull_gaps[low:high] / errors[low:high]) > 4
        ]
        if not tangents:
            return None
        _, low, high = max(tangents)
        slope, radius = (entropy[0, high] - entropy[0, low]) / (energy[high] - energy[low]), max((high - low) // 8, 2)
        peaks = [_fit_peak(energy, entropy - slope * energy, end, radius) for end in (low, high)]
        return np.asarray(1 / (slope + (peaks[1][1] - peaks[0][1]) / (peaks[1][0] - peaks[0][0])))


def _estimate_tail_weight(weights: Array) -> float:
    """Estimate the weight before `weights[0]` by geometric extrapolation of the first `weights`."""
    span = min(3, len(weights) - 1)
    if weights[0] < 1e-30:
        return 0.0
    ratio = (weights[0] / weights[span]) ** (1 / span) if weights[span] > weights[0] else 1.0
    return float(weights[0] * ratio / (1 - ratio)) if ratio < 1 else np.inf


def _find_upper_hull(x: Array, y: Array) -> list[int]:
    def compute_slope(start: int, end: int) -> float:
        return float((y[end] - y[start]) / (x[end] - x[start]))

    hull: list[int] = []
    for index in range(len(x)):
        while len(hull) > 1 and compute_slope(hull[-2], index) >= compute_slope(hull[-2], hull[-1]):
            hull.pop()
        hull.append(index)
    return hull


def _fit_peak(x: Array, y: Array, centre: int, radius: int) -> tuple[float, Array]:
    """Fit a cubic around index `centre`; return the position of y[0]'s peak, and each replicate's value there."""
    radius = min(radius, centre, len(x) - 1 - centre)
    if radius < 2:
        return float(x[centre]), y[:, centre]
    window = slice(centre - radius, centre + radius + 1)
    cubics = np.polynomial.polynomial.polyfit(x[window] - x[centre], y[:, window].T, 3)
    fine_offsets = np.linspace(x[window][0], x[window][-1], 401) - x[centre]
    fitted_values = np.polynomial.polynomial.polyval(fine_offsets, cubics)
    peak_index = fitted_values[0].argmax()
    return float(x[centre] + fine_offsets[peak_index]), fitted_values[:, peak_index]
