"""Contributions and couplings of the CVs of a tensor ABF run: an analysis of variance of the fitted surface."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from raysample.arrays import Array, Arrays, flatten_other_axes
from raysample.methods.tensor.splines import ORDER, compute_interval_products, create_design_matrix
from raysample.methods.tensor.terms import Term, group_by_cvs
from raysample.space.grid import Axis
from raysample.statistics.estimate import Profile

_NEGLIGIBLE_RMS = 0.1  # kT
_MAX_FREE_ENERGY = 25.0  # kT on a CV's profile. With the usual cap, walkers visit every combination of lower bins.
# Walkers seldom reach that limit in two CVs at once, so the fit is noisy there. A coupling must also show below this.
_INTERIOR_FREE_ENERGY = 20.0


class Couplings:
    """Values are in kT. Means cover only the sampled bins of each CV, since the fit is undetermined elsewhere."""

    def __init__(self, terms: Sequence[Term], profiles: Sequence[Profile], window: float = _MAX_FREE_ENERGY) -> None:
        self._terms, self._profiles = terms, profiles
        self._axes, self._interval_count = [profile.axis for profile in profiles], terms[0].factors.shape[1] - ORDER + 1
        log_weights = [np.nan_to_num(profile.log_weight[0], nan=-np.inf) for profile in profiles]
        self._sampled_masks = [log_weight >= log_weight.max() - window for log_weight in log_weights]
        self._overlaps = [self._compute_spline_overlaps(sampled_mask) for sampled_mask in self._sampled_masks]
        self._groups = group_by_cvs(component for term in terms for component in self._centre_term(term))

    @cached_property
    def _interior_couplings(self) -> Couplings:
        return Couplings(self._terms, self._profiles, _INTERIOR_FREE_ENERGY)

    def _is_coupled(self, cvs: Sequence[int]) -> bool:
        return self._compute_rms(key for key in self._groups if len(key) > 1 and set(cvs) <= set(key)) > _NEGLIGIBLE_RMS

    def _compute_spline_overlaps(self, sampled_mask: Array) -> Array:
        """Return the mean product of each pair of B-splines over the bins in `sampled_mask`."""
        interval_weights = np.repeat(sampled_mask, self._interval_count).reshape(self._interval_count, -1).sum(1)
        return np.asarray(np.average(compute_interval_products(self._interval_count), 0, interval_weights))

    def _centre_term(self, term: Term) -> Iterator[Term]:
        """Split `term`, up to a constant, into terms with zero-mean factors. Terms on different CVs are orthogonal."""
        means = np.array([self._overlaps[cv].sum(0) @ term.get_factor(cv) for cv in term.cvs])
        for mask in map(np.array, itertools.product([True, False], repeat=len(term.cvs))):
            if mask.any():
                factors = (term.factors - means[:, None])[mask]
                factors[0] *= means[~mask].prod()
                yield Term(tuple(itertools.compress(term.cvs, mask)), factors)

    def _compute_mean_products(self, group: Sequence[Term], cvs: Iterable[int]) -> Array:
        """Return the mean product of the factors of `cvs` for each pair of terms in `group`, which share their CVs."""
        result = np.ones((len(group), len(group)))
        for cv in cvs:
            factors = np.array([term.get_factor(cv) for term in group])
            result *= factors @ self._overlaps[cv] @ factors.T
        return result

    def _compute_rms(self, cv_sets: Iterable[tuple[int, ...]]) -> float:
        return math.sqrt(max(sum(self._compute_mean_products(self._groups[cvs], cvs).sum() for cvs in cv_sets), 0.0))

    def compute_mean_squares(self, cvs: Sequence[int]) -> Array:
        """Return, for each bin of `cvs`, the mean square over the other CVs of the couplings that include all `cvs`."""
        squares = np.zeros([self._axes[cv].bin_count for cv in cvs])
        for group_cvs, group in self._groups.items():
            if len(group_cvs) > 1 and set(cvs) <= set(group_cvs):
                values = np.ones((1, len(group)))
                for cv in cvs:
                    centres = (
                        (np.arange(self._axes[cv].bin_count) + 0.5) * self._interval_count / self._axes[cv].bin_count
                    )
                    factors = (
                        create_design_matrix(centres, self._interval_count)
                        @ np.array([term.get_factor(cv) for term in group]).T
                    )
                    values = (values[:, None] * factors).reshape(-1, len(group))
                other_products = self._compute_mean_products(group, set(group_cvs) - set(cvs))
                squares += (values @ other_products * values).sum(1).reshape(squares.shape)
        sampled_mask = math.prod(np.ix_(*(self._sampled_masks[cv].astype(int) for cv in cvs)))
        return np.where(sampled_mask, np.maximum(squares, 0), np.nan)

    def compute_contributions(self, kT: float) -> Arrays:
        """Return a row for each CV, then a row for each coupled pair in descending order of its total."""
        pairs = sorted(cvs for cvs in self._groups if len(cvs) == 2)
        pair_rows = sorted((self._create_row(pair, kT) for pair in pairs), key=lambda row: -row["total"])
        rows = [self._create_row((cv,), kT) for cv in range(len(self._axes))]
        rows += [row for row in pair_rows if row["role"] == "coupled"]
        return {
            name: np.array([row[name] for row in rows], object if isinstance(cell, str) else float)
            for name, cell in rows[0].items()
        }

    def _create_row(self, cvs: tuple[int, ...], kT: float) -> dict[str, Any]:
        total = self._compute_rms(key for key in self._groups if set(cvs) <= set(key))
        is_coupled = self._is_coupled(cvs) and self._interior_couplings._is_coupled(cvs)
        regions = [(math.nan, math.nan)] * 2
        if is_coupled:
            squares = np.nan_to_num(self.compute_mean_squares(cvs))
            for axis_index, cv in enumerate(cvs):
                regions[axis_index] = _find_densest_half(self._axes[cv], flatten_other_axes(squares, axis_index).sum(1))
        return {
            "cv": self._axes[cvs[0]].name,
            "partner": self._axes[cvs[1]].name if len(cvs) > 1 else "",
            "role": "coupled" if is_coupled else "independent" if total > _NEGLIGIBLE_RMS else "negligible",
            "total": kT * total,
            "alone": kT * self._compute_rms([cvs]),
        } | dict(zip(("from", "to", "partner_from", "partner_to"), (*regions[0], *regions[1]), strict=True))


def _find_densest_half(axis: Axis, weights: Array) -> tuple[float, float]:
    """Return the shortest range that contains half of the sum of `weights`. On a periodic axis it may wrap around."""
    cumulative = np.cumsum([0, *weights, *(weights if axis.is_periodic else ())])
    ends = np.searchsorted(cumulative, cumulative[: axis.bin_count] + weights.sum() / 2)
    first = int(np.where(ends < len(cumulative), ends - np.arange(axis.bin_count), np.inf).argmin())
    last = (ends[first] - 1) % axis.bin_count + 1
    return axis.low + first * axis.bin_width, axis.low + last * axis.bin_width
