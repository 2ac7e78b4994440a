"""Corrects the fitted surface of an extended-system run, so that its marginals are the measured profiles and pairs.

The fit is of the extended variables: their harmonic coupling smooths it, and their noisy forces can mask a coupling
between CVs. The reweighted histograms have neither error. So a table over each CV and each pair is added to the fit, by
iterative proportional fitting. A marginal of the surface is the mean, over recorded states, of its conditional
distribution given the other CVs. That needs no integral over all CVs, and the true surface is a fixed point.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from raysample.analysis.regions import create_spline, interpolate_surface
from raysample.arrays import Array
from raysample.methods.tensor.splines import ORDER, create_design_matrix
from raysample.methods.tensor.terms import Term
from raysample.space.grid import Axis, Grid
from raysample.statistics.estimate import Estimate

_ITERATION_COUNT = 12
_STATE_COUNT = 1024
_MAX_PAIR_BINS = 2**14  # bounds the memory; on a finer grid the harmonic coupling smooths little
_MAX_TOTAL_PAIR_BINS = 2**16  # bounds the time
_MAX_QUANTILE_COUNT, _STATES_PER_CONSTRAINT = 8, 16
_ERROR_WINDOW = 6.0  # kT; the bins that fix a marginal's free constant
_MIN_CHI_SQUARED = 2.0  # per bin; above it, a marginal's residual exceeds its noise
_MAX_ERROR = 0.5  # kT; a bin with a larger error has too few samples for that error to be reliable
_MAX_EXPONENT = 300.0


class _Factor(NamedTuple):
    cvs: tuple[int, ...]
    values: Array  # at the centres of the bins of those CVs


class _Marginal(NamedTuple):
    cvs: tuple[int, ...]
    grid: Grid
    free_energy: Array  # (bin,): at its centre, in kT; NaN without reliable data
    errors: Array
    probabilities: Array


def _read_marginal(cvs: tuple[int, ...], estimate: Estimate) -> _Marginal | None:
    grid, log_weight = estimate.grid, estimate.log_weight
    errors = estimate.compute_log_error(log_weight, _ERROR_WINDOW)
    if not (errors < _MAX_ERROR).any():
        return None
    centres = np.stack(np.meshgrid(*(axis.centres for axis in grid.axes), indexing="ij"), -1).reshape(grid.size, -1)
    free_energy = np.where(errors < _MAX_ERROR, interpolate_surface(grid, -log_weight[0], centres), np.nan)
    probabilities = np.fmax(np.exp(log_weight[0] - np.nanmax(log_weight[0])), 1e-30)
    return _Marginal(cvs, grid, free_energy, errors, probabilities)


def _tabulate_term(term: Term, axes: Sequence[Axis]) -> list[_Factor]:
    interval_count = term.factors.shape[1] - ORDER + 1
    positions = ((np.arange(axes[cv].bin_count) + 0.5) * interval_count / axes[cv].bin_count for cv in term.cvs)
    return [
        _Factor((cv,), create_design_matrix(position, interval_count) @ factor)
        for cv, position, factor in zip(term.cvs, positions, term.factors, strict=True)
    ]


def _compute_conditionals(products: Sequence[Sequence[_Factor]], state_bins: Array, marginal: _Marginal) -> Array:
    """Return, by (state, bin), the distribution of the marginal's CVs on the sum of `products` given the other CVs."""
    shape = len(state_bins), *marginal.grid.shape
    state_index, *bin_indices = np.indices(shape, sparse=True)
    indices = {cv: column[state_index] for cv, column in enumerate(state_bins.T)}
    indices |= dict(zip(marginal.cvs, bin_indices, strict=True))
    sums_by_shape: dict[tuple[int, ...], Array] = defaultdict(lambda: np.zeros(()))  # few are as large as `shape`
    for factors in products:
        if any(cv in marginal.cvs for factor in factors for cv in factor.cvs):
            values = np.asarray(math.prod(factor.values[tuple(indices[cv] for cv in factor.cvs)] for factor in factors))
            sums_by_shape[values.shape] = sums_by_shape[values.shape] + values
    surface = sum(sums_by_shape.values(), np.zeros(shape)).reshape(len(state_bins), -1)
    return np.asarray(softmax(-np.minimum(surface - surface.min(1, keepdims=True), _MAX_EXPONENT), 1))


def _fit_table(conditionals: Array, weights: Array, marginal: _Marginal) -> Array | None:
    """Return the correction to the surface in each bin of `marginal`, or None if they agree within the errors."""
    is_known, table = np.isfinite(marginal.free_energy), np.zeros(marginal.grid.size)
    variances = marginal.errors[is_known] ** 2
    for _ in range(_ITERATION_COUNT):
        scales = np.exp(-np.clip(table, -_MAX_EXPONENT, _MAX_EXPONENT))
        probabilities = scales * ((weights / (conditionals @ scales)) @ conditionals)
        residuals = marginal.free_energy[is_known] + np.log(np.maximum(probabilities[is_known], 1e-300))
        table[is_known] += residuals - np.average(residuals, weights=1 / variances)
    chi_squared = np.mean(table[is_known] ** 2 / variances)
    if chi_squared < _MIN_CHI_SQUARED:
        return None
    signal_variance = (chi_squared - 1) / np.mean(1 / variances)
    table[is_known] *= signal_variance / (signal_variance + variances)  # a Wiener filter
    return marginal.grid.fill_missing_bins(table, is_known).reshape(marginal.grid.shape)


def _rake_weights(state_bins: Array, profiles: Sequence[_Marginal]) -> Array:
    """Return state weights that reproduce the measured `profiles`. A strong coupling would amplify any mismatch."""
    weights = np.ones(len(state_bins))
    quantile_count = np.clip(len(state_bins) // (_STATES_PER_CONSTRAINT * state_bins.shape[1]), 2, _MAX_QUANTILE_COUNT)
    for profile in [*profiles] * _ITERATION_COUNT:
        probabilities = profile.probabilities / profile.probabilities.sum()
        bin_quantiles = ((np.cumsum(probabilities) - probabilities / 2) * quantile_count).astype(int)
        bin_quantiles = bin_quantiles.clip(max=quantile_count - 1)
        quantiles = bin_quantiles[state_bins[:, profile.cvs[0]]]
        weights *= np.bincount(bin_quantiles, probabilities)[quantiles] / np.bincount(quantiles, weights)[quantiles]
    return weights


def _select_marginals(terms: Sequence[Term], cv_count: int, sizes: dict[tuple[int, ...], int]) -> list[tuple[int, ...]]:
    """Select each profile, a grid over all CVs, and the most strongly coupled pairs that fit in the bin limits."""
    selected = [cvs for cvs in sizes if len(cvs) in (1, cv_count)]
    pairs = [cvs for cvs, size in sizes.items() if 1 < len(cvs) < cv_count and size <= _MAX_PAIR_BINS]
    strengths: dict[tuple[int, ...], float] = defaultdict(float)
    for term in terms:
        for pair in itertools.combinations(term.cvs, 2):
            strengths[pair] += term.rms
    pairs.sort(key=lambda pair: -strengths[pair])
    is_within_limit = np.cumsum([sizes[pair] for pair in pairs]) <= _MAX_TOTAL_PAIR_BINS
    return [*selected, *itertools.compress(pairs, is_within_limit)]


def fit_correction(
    terms: Sequence[Term],
    axes: Sequence[Axis],
    states: Array,
    weights: Array,
    estimates: dict[tuple[int, ...], Estimate],
) -> Callable[[Array], Array]:
    """Return a function that maps rows of CV values to the correction to the sum of `terms`, in kT.

    `states` are rows of CV values, with `weights` that sum to 1. `estimates` maps CV indices to their histogram.
    """
    selected = _select_marginals(terms, len(axes), {cvs: estimate.grid.size for cvs, estimate in estimates.items()})
    marginals = [marginal for cvs in selected if (marginal := _read_marginal(cvs, estimates[cvs]))]
    states = states[np.searchsorted(np.cumsum(weights), (np.arange(_STATE_COUNT) + 0.5) / _STATE_COUNT)]
    columns = (np.floor((column - axis.low) / axis.bin_width) for axis, column in zip(axes, states.T, strict=True))
    state_bins = np.column_stack(
        [
            bins % axis.bin_count if axis.is_periodic else bins.clip(0, axis.bin_count - 1)
            for axis, bins in zip(axes, columns, strict=True)
        ]
    ).astype(int)
    state_weights = _rake_weights(state_bins, [marginal for marginal in marginals if len(marginal.cvs) == 1])
    products = [_tabulate_term(term, axes) for term in terms]
    tables: dict[tuple[int, ...], Array] = {}
    for is_repeat, marginal in itertools.product((False, True), marginals):
        if is_repeat and len(marginal.cvs) > 1 and marginal.cvs not in tables:
            continue
        conditions = state_bins[:1] if len(marginal.cvs) == len(axes) else state_bins
        conditionals = _compute_conditionals(
            [*products, *([_Factor(*item)] for item in tables.items())], conditions, marginal
        )
        if (table := _fit_table(conditionals, state_weights[: len(conditions)], marginal)) is not None:
            tables[marginal.cvs] = tables.get(marginal.cvs, 0.0) + table
    splines = {cvs: create_spline(estimates[cvs].grid, table) for cvs, table in tables.items()}
    return lambda points: sum((spline(points[:, cvs]) for cvs, spline in splines.items()), np.zeros(len(points)))
