"""Free-energy differences from the densities at common bin boundaries, which have less variance than visit counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.ndimage import uniform_filter

from raysample.arrays import Array
from raysample.methods.entropic.edges import compute_inverse_variance
from raysample.space.grid import Grid
from raysample.statistics.estimate import compute_jackknife_error, compute_logs
from raysample.statistics.poisson import Edges, fit_surface

_MIN_SAMPLE_COUNT, _MIN_RESOLVED_COUNT = 30, 2
# Tolerances in standard errors. The edge statistic has long tails with few groups and many edges.
_EDGE_TOLERANCE, _SURFACE_TOLERANCE = 10.0, 3.0
_NOISE_WINDOW_BINS = 5  # bins along each axis over which the variance is averaged


def refine_log_weights(
    grid: Grid,
    counts: Array,
    wham_logs: Array,
    densities: Sequence[Sequence[Array]],
    fractions: Array,
    is_resolved: bool,
) -> Array:
    """Return ln of each bin's probability, refined from `wham_logs`.

    For each axis, `densities` has the densities at the lower and upper boundary, divided by that probability.
    They derive from the force, and so omit an energy step too narrow to be sampled. Visit counts omit nothing, and are
    used wherever the two disagree or the counts are more precise. If `is_resolved`, the bins are known to resolve every
    energy change: a few samples suffice for a density, and counts that disagree are out of equilibrium.
    """
    edge_sets = []
    for axis_index, (lower_densities, upper_densities) in enumerate(densities):
        lower, upper = grid.get_neighbour_pairs(axis_index)
        density_below, density_above = upper_densities[:, lower], lower_densities[:, upper]
        sample_counts = compute_inverse_variance(counts[lower], counts[upper])
        is_valid = (
            (sample_counts > (_MIN_RESOLVED_COUNT if is_resolved else _MIN_SAMPLE_COUNT))
            & (density_below > 0).all(0)
            & (density_above > 0).all(0)
        )
        wham = wham_logs[:, upper] - wham_logs[:, lower]
        delta = np.where(is_valid, compute_logs(density_below) - compute_logs(density_above), wham)
        if is_resolved:
            variance = _estimate_sample_variance(
                grid, lower, sample_counts * is_valid, compute_jackknife_error(delta, fractions)
            )
        else:
            is_valid &= abs(delta - wham)[0] < _EDGE_TOLERANCE * compute_jackknife_error(delta - wham, fractions)
            is_valid &= compute_jackknife_error(delta, fractions) < 2 * compute_jackknife_error(wham, fractions)
            delta = np.where(is_valid, delta, wham)
            variance = 1 + np.nan_to_num(delta[0]) ** 2 / 2  # weights vary more across a steep bin
        edge_sets.append(Edges(lower, upper, np.where(is_valid, 1.0, 0.1) * sample_counts / variance, delta))
    refined_logs = fit_surface(edge_sets, wham_logs, grid.shape)

    is_sampled = counts > max(_MIN_SAMPLE_COUNT, 0.1 * counts.mean())
    if is_resolved or not is_sampled.any():
        return refined_logs
    refined, wham = (
        logs[:, is_sampled] - logs[:, is_sampled].mean(1, keepdims=True) for logs in (refined_logs, wham_logs)
    )
    difference_error, refined_error, wham_error = (
        compute_jackknife_error(logs, fractions) for logs in (refined - wham, refined, wham)
    )
    is_consistent = np.mean(((refined - wham)[0] / np.maximum(difference_error, 1e-9)) ** 2) < _SURFACE_TOLERANCE**2
    return refined_logs if is_consistent and np.median(refined_error) < 1.5 * np.median(wham_error) else wham_logs


def _estimate_sample_variance(grid: Grid, bins: Array, sample_counts: Array, errors: Array) -> Array:
    """Return each edge's variance times its effective `sample_counts`. A molecule's torque is noisier under strain.

    A single edge's error is too noisy to use as a weight, so it is pooled with its neighbours' errors, and with the
    mean over all edges where the neighbours have few samples.
    """
    modes: Any = ["wrap" if axis.is_periodic else "constant" for axis in grid.axes]

    def average_neighbours(values: Array) -> Array:
        bin_sums = np.bincount(bins, values, grid.size).reshape(grid.shape)
        return np.asarray(uniform_filter(bin_sums, _NOISE_WINDOW_BINS, mode=modes).ravel()[bins].clip(0))

    squares = (np.nan_to_num(errors) * sample_counts) ** 2
    mean_variance = squares.sum() / sample_counts.sum() if squares.any() else 1.0
    return np.asarray(
        (average_neighbours(squares) + _MIN_RESOLVED_COUNT * mean_variance)
        / (average_neighbours(sample_counts) + _MIN_RESOLVED_COUNT)
    )
