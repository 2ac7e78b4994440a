"""Two estimators of the entropy difference between bins, both independent of the bias."""

from collections.abc import Iterator, Sequence

import numpy as np

from raysample.arrays import Array
from raysample.space.grid import Grid
from raysample.statistics.estimate import compute_logs, divide_sums
from raysample.statistics.poisson import Edges

_EXTRAPOLATION_BINS = 16


def create_transition_edges(counts: Array, transition_counts: Array, level_offsets: Sequence[int]) -> Iterator[Edges]:
    """Yield edges from the identity states(a) x moves(a to b) = states(b) x moves(b to a).

    `counts` is (replicate, level) and `transition_counts` is (replicate, level, offset).
    """
    for offset in (offset for offset in level_offsets if 0 < offset < counts.shape[1]):
        up, down = (
            transition_counts[:, :-offset, level_offsets.index(offset)],
            transition_counts[:, offset:, level_offsets.index(-offset)],
        )
        delta = compute_logs(divide_sums(up, counts[:, :-offset])) - compute_logs(divide_sums(down, counts[:, offset:]))
        lower = np.arange(up.shape[1])
        yield Edges(lower, lower + offset, compute_inverse_variance(up[0], down[0]), delta)


def compute_inverse_variance(first_count: Array, second_count: Array) -> Array:
    """Return the inverse variance of the log-ratio of two counts."""
    return np.asarray(first_count * second_count / np.maximum(first_count + second_count, 1e-300))


def compute_histogram_slopes(grid: Grid, counts: Array, weights: Array, bias_per_bin: Array) -> Array:
    """Return one histogram's sums for Berg's rule, as (axis, 2, bin): each edge's weight and weighted delta.

    An entropy difference across empty bins is divided evenly among them, so bins without states do not disconnect the
    grid.
    """
    sums = np.zeros((len(grid.axes), 2, grid.size))
    entropy = np.log(weights, out=np.zeros(grid.size), where=counts > 0) + bias_per_bin
    for axis_index, axis in enumerate(grid.axes):
        lines = np.moveaxis(np.arange(grid.size).reshape(grid.shape), axis_index, -1).reshape(-1, axis.bin_count)
        lines = np.c_[lines, lines[:, 0]] if axis.is_periodic else lines
        bins = lines.ravel()
        visited_indices = np.flatnonzero(counts[bins] > 0)
        if len(visited_indices) < 2:
            continue
        lower, upper, gaps = bins[visited_indices[:-1]], bins[visited_indices[1:]], np.diff(visited_indices)
        weight = (
            compute_inverse_variance(counts[lower], counts[upper])
            / gaps
            * (np.diff(visited_indices // lines.shape[1]) == 0)
        )
        spanned_bins = bins[visited_indices[0] : visited_indices[-1]]
        for row, values in enumerate((weight, weight * (entropy[upper] - entropy[lower]) / gaps)):
            sums[axis_index, row] = np.bincount(spanned_bins, np.repeat(values, gaps), grid.size)
    return sums


def create_slope_edges(grid: Grid, sums: Array) -> Iterator[Edges]:
    for axis_index, (weight, weighted_delta) in enumerate(sums):
        lower, upper = grid.get_neighbour_pairs(axis_index)
        yield Edges(lower, upper, weight[lower], (weighted_delta[lower] / np.maximum(weight[lower], 1e-300))[None])


def extrapolate_entropy(entropy: Array, is_visited: Array) -> Array:
    """Extrapolate a decreasing `entropy` linearly for `_EXTRAPOLATION_BINS` bins past the last visited bin.

    A walker in that bin can then continue without waiting for a refit. This matters because arrivals there are rare.
    """
    visited_indices = np.flatnonzero(is_visited)
    if len(visited_indices) <= _EXTRAPOLATION_BINS:
        return np.zeros(len(entropy))
    inner_index, last_index = visited_indices[-1 - _EXTRAPOLATION_BINS], visited_indices[-1]
    slope = min((entropy[last_index] - entropy[inner_index]) / (last_index - inner_index), 0.0)
    return np.asarray(slope * np.clip(np.arange(len(entropy)) - last_index, 0, _EXTRAPOLATION_BINS))
