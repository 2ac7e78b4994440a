"""The joint distribution of every pair of CVs or, with three CVs or fewer, of all CVs.

These histograms have too many bins to send in a tally. Walkers send weighted visits instead, and the server bins them.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.limits import MAX_AXES
from raysample.methods.base import MAX_GROUP_COUNT
from raysample.space.grid import Axis, Grid
from raysample.statistics.estimate import Estimate, compute_logs

_LOG_WEIGHT_SCALE = 512.0  # quantization levels per unit of -ln(weight) in an encoded visit
_MAX_GROUPED_VALUES = 2**23
# In kT. No single-CV bias samples bins where both CVs have high free energy, so they would delay convergence.
_MAX_PAIR_WINDOW = 6.0
_MAX_EVALUATED_HISTOGRAMS, _REFERENCE_BIN_COUNT = 32, 2500
_ADDITIONS_PER_TALLY, _MIN_VISITS, _MAX_VISITS = 2**22, 2**14, 2**16


class JointHistograms:
    def __init__(self, axes: Sequence[Axis]) -> None:
        self._axes = axes
        self._cv_sets = list(itertools.combinations(range(len(axes)), 2 if len(axes) > MAX_AXES else len(axes)))
        self.bin_count = sum(math.prod(axes[cv].bin_count for cv in cvs) for cvs in self._cv_sets)

    def __iter__(self) -> Iterator[tuple[tuple[int, ...], Grid, slice]]:
        """Yield each histogram's CVs, its grid, and its slice of the concatenated bins."""
        offset = 0
        for cvs in self._cv_sets:
            grid = Grid(tuple(self._axes[cv] for cv in cvs))
            yield cvs, grid, slice(offset, offset + grid.size)
            offset += grid.size

    def create_empty_arrays(self) -> Arrays:
        group_count = min(max(1 << (_MAX_GROUPED_VALUES // self.bin_count).bit_length() - 1, 8), MAX_GROUP_COUNT)
        return {
            "kept_panel_weights": np.zeros((self.bin_count, group_count), np.float32),
            "kept_panel_counts": np.zeros(self.bin_count, np.float32),
            "kept_panel_visits": np.zeros(group_count),
        }

    def compute_rms_error(self, estimate: Estimate, window: float) -> float:
        """Return the RMS error in kT of some histograms. Finer histograms are scaled to `_REFERENCE_BIN_COUNT` bins."""
        histograms, squared_errors = list(self), []
        window = window if len(histograms) == 1 else min(window, _MAX_PAIR_WINDOW)
        for _, grid, bin_slice in histograms[:: -(-len(histograms) // _MAX_EVALUATED_HISTOGRAMS)]:
            joint = create_joint_estimate(estimate, grid, bin_slice)
            errors = joint.compute_log_error(joint.log_weight, window)[
                joint.compute_window_mask(joint.log_weight, window)
            ]
            squared_errors.append(
                np.mean(errors**2) * min(_REFERENCE_BIN_COUNT / grid.size, 1) if errors.size else np.inf
            )
        return math.sqrt(np.mean(squared_errors)) if np.isfinite(squared_errors).all() else math.inf

    def encode_visits(self, weights: Array, bins: Array, groups: Array) -> Array:
        """Encode visits as rows of 16-bit integers. Above `target_count`, subsample and reweight to limit the cost."""
        target_count = np.clip(_ADDITIONS_PER_TALLY // len(self._cv_sets), _MIN_VISITS, _MAX_VISITS)
        # Low-weight visits sample the high free energies, so their retention probability has a lower bound.
        priorities = np.where(weights > 0, np.sqrt(weights, dtype=float) + 0.3 * np.sqrt(weights).mean(), 0)
        probabilities = (
            np.minimum(priorities * target_count / (priorities.sum() + 1e-300), 1)
            if len(weights) > target_count
            else priorities > 0
        )
        retained = np.flatnonzero(np.diff(np.floor(0.5 + np.cumsum(probabilities)), prepend=0))
        encoded_weights = np.rint((16 - np.log(weights[retained] / probabilities[retained])) * _LOG_WEIGHT_SCALE)
        return np.column_stack([bins[retained], groups[retained], np.clip(encoded_weights, 0, 2**16 - 1)]).astype(
            np.uint16
        )

    def add_visits(self, bias: Arrays, visits: Array) -> Arrays:
        """Weight `visits` by the square of their time, because early visits are out of equilibrium."""
        previous_count, group_count = bias["kept_panel_visits"].sum(), len(bias["kept_panel_visits"])
        *bins, group, encoded_weights = np.ascontiguousarray(visits.T)
        group, weight = group % group_count, np.exp(16 - encoded_weights / _LOG_WEIGHT_SCALE)
        weights = bias["kept_panel_weights"] * np.float32((previous_count / (previous_count + len(visits))) ** 2)
        counts = bias["kept_panel_counts"].copy()
        for cvs, grid, bin_slice in self:
            flat_index = bins[cvs[0]].astype(np.int32)
            for cv in cvs[1:]:
                flat_index = flat_index * self._axes[cv].bin_count + bins[cv]
            weights[bin_slice] += np.bincount(
                flat_index * group_count + group, weight, grid.size * group_count
            ).reshape(-1, group_count)
            counts[bin_slice] += np.bincount(flat_index, minlength=grid.size)
        return {
            "kept_panel_weights": weights,
            "kept_panel_counts": counts,
            "kept_panel_visits": bias["kept_panel_visits"] + np.bincount(group, minlength=group_count),
        }


def create_joint_estimate(estimate: Estimate, grid: Grid, bin_slice: slice) -> Estimate:
    """Return one joint histogram as an `Estimate` of the form that a grid method produces."""
    tensor, visits = estimate.tensor, estimate.tensor["panel_visits"]
    by_group = tensor["panel_weights"][bin_slice].T[visits > 0].astype(float)
    log_weights = compute_logs(np.vstack([by_group.sum(0), by_group.sum(0) - by_group]))
    fractions, counts = visits[visits > 0] / visits.sum(), tensor["panel_counts"][bin_slice]
    return replace(
        drop_tensor_fields(estimate), grid=grid, group_fractions=fractions, log_weight=log_weights, bin_counts=counts
    )


def drop_tensor_fields(estimate: Estimate) -> Estimate:
    return replace(estimate, tensor={}, biased_profile_count=0, profiles=[], open_ends=[])
