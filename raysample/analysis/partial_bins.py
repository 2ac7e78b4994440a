"""Integrates part of a bin, using a density exp(polynomial) fitted to the measured weights of the nearby bins."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from scipy.special import logsumexp, softmax

from raysample.arrays import Array

_STENCIL_SIZES = 5, 3, 2  # in bins, and in coefficients of the polynomial
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(24)
_MAX_ITERATIONS = 30
_TOLERANCE = 1e-6  # in ln of a bin's weight


def _create_quadrature(low: float, high: float) -> tuple[Array, Array]:
    """Return the Gauss-Legendre nodes on [low, high], and ln of their weights."""
    return low + (high - low) * (_NODES + 1) / 2, np.log((high - low) * _NODE_WEIGHTS / 2)


def _fit_log_density(targets: Array, offsets: Array) -> Array:
    """Return polynomial coefficients for each row of `targets`, which holds ln of the bin weights at `offsets`.

    The polynomial's argument is in bins from the centre of the bin at offset 0. A row is NaN if Newton's method fails.
    """
    nodes, log_node_weights = _create_quadrature(-0.5, 0.5)
    powers = (offsets[:, None] + nodes)[..., None] ** np.arange(len(offsets))  # (bin, node, coefficient)
    coefficients = np.zeros(targets.shape)
    pending = np.arange(len(targets))
    for _ in range(_MAX_ITERATIONS):
        logs = np.tensordot(coefficients[pending], powers, (1, 2)) + log_node_weights
        residuals = targets[pending] - logsumexp(logs, -1)
        is_pending = ~(abs(residuals) < _TOLERANCE).all(1)
        if not len(pending := pending[is_pending]):
            break
        jacobians = np.einsum("rbn,bnc->rbc", softmax(logs[is_pending], -1), powers)
        coefficients[pending] += np.linalg.solve(jacobians, residuals[is_pending, :, None])[..., 0]
    coefficients[pending] = np.nan
    return coefficients


def _integrate_density(coefficients: Array, low: float, high: float) -> Array:
    """Return ln of each row's integral from `low` to `high`, where the bin at offset 0 spans 0 to 1."""
    if high <= low:
        return np.full(len(coefficients), -np.inf)
    nodes, log_node_weights = _create_quadrature(low - 0.5, high - 0.5)
    return np.asarray(logsumexp(np.polynomial.polynomial.polyval(nodes, coefficients.T) + log_node_weights, -1))


def _list_offsets(size: int) -> Iterator[Array]:
    """Yield each range of `size` consecutive offsets that includes 0, the most central first."""
    for first in sorted(range(1 - size, 1), key=lambda first: abs(2 * first + size - 1)):
        yield first + np.arange(size)


def _estimate_log_fraction(rows: Array, index: int, limits: tuple[float, float], size: int, periodic: bool) -> Array:
    """Return ln of the bin's fraction within `limits` by (replicate, row); NaN if no stencil of `size` bins fits."""
    result, bin_count = np.full(rows.shape[:2], np.nan), rows.shape[2]
    for offsets in _list_offsets(size):
        indices = index + offsets
        if size > bin_count or not (periodic or (indices[0] >= 0 and indices[-1] < bin_count)):
            continue
        targets = rows[..., indices % bin_count] - rows[..., [index]]
        selected = np.isnan(result[0]) & np.isfinite(targets).all((0, 2))
        coefficients = _fit_log_density(targets[:, selected].reshape(-1, size), offsets)
        below, inside, above = (_integrate_density(coefficients, *bounds) for bounds in pairwise([0.0, *limits, 1.0]))
        fractions = (inside - logsumexp([below, inside, above], 0)).reshape(len(rows), -1)
        result[:, selected] = np.where(np.isnan(fractions).any(0), np.nan, fractions)
    return result


def integrate_partial_bin(
    log_weight: Array, index: int, limits: tuple[float, float], periodic: bool, lower_order: bool
) -> Array:
    """Return ln of the weight within `limits`, from 0 to 1, of the bin at `index` in the last axis of `log_weight`.

    The first axis indexes the replicates. Each row uses the largest stencil that has data, or with `lower_order`, the
    next smaller one. If no stencil has data, the density is uniform.
    """
    rows = log_weight.reshape(len(log_weight), -1, log_weight.shape[-1])
    log_fractions = np.full(rows.shape[:2], np.log(limits[1] - limits[0]))
    remaining_fits = np.full(rows.shape[1], 1 + lower_order)
    for size in _STENCIL_SIZES:
        pending = np.flatnonzero(remaining_fits)
        estimates = _estimate_log_fraction(rows[:, pending], index, limits, size, periodic)
        is_fitted = np.isfinite(estimates[0])
        remaining_fits[pending[is_fitted]] -= 1
        is_final = remaining_fits[pending] == 0
        log_fractions[:, pending[is_final]] = estimates[:, is_final]
    return np.asarray(log_weight[..., index] + log_fractions.reshape(log_weight.shape[:-1]))
