"""Evidence that the lowest and highest energies sampled on a discrete model are the ends of its spectrum."""

import numpy as np

from raysample.arrays import Array
from raysample.space.grid import Axis, Grid

_MAX_OVERSAMPLING = 30.0
_TARGET_MOVE_COUNT = 10.0


def describe_unconfirmed_end(axis: Axis, group_counts: Array) -> str | None:
    """Require every group to reach both extreme levels, unless they end `axis`. `group_counts` is (group, bin).

    Reaching all of 32 groups takes about 130 independent first passages. If the next level had a twentieth of the
    passage rate, 99% of runs would have sampled it by then.
    """
    group_count, reached_counts = len(group_counts), np.count_nonzero(group_counts, axis=0)
    visited_indices = np.flatnonzero(reached_counts)
    for name, index, limit in (("lowest", visited_indices[0], 0), ("highest", visited_indices[-1], axis.bin_count - 1)):
        if index != limit and reached_counts[index] < group_count:
            return (
                f"only {reached_counts[index]} of {group_count} groups of walkers have reached the {name} energy, "
                f"{axis.centres[index]:g}, so there may be states beyond it"
            )
    return None


def compute_log_oversampling(grid: Grid, move_counts: Array) -> Array:
    """Return ln of each level's oversampling factor. `move_counts` is (level, offset): the mean moves per state.

    With less than one downhill move on average, most states of a level are local minima, and walkers reach the next
    level only by many attempts from the levels nearby. Uphill moves play the same role at the top of the spectrum.
    Without such a level, as in a ferromagnet, the factor is 1.
    """
    outward_counts = np.minimum(*(half.sum(1) for half in np.hsplit(move_counts, 2)))
    if not (is_known := outward_counts > 0).any():
        return np.zeros(grid.size)
    outward_counts = grid.fill_missing_bins(outward_counts, is_known)
    max_oversampling = np.clip(1 / outward_counts.min(), 1.0, _MAX_OVERSAMPLING)
    return np.asarray(np.log(np.clip(_TARGET_MOVE_COUNT / outward_counts, 1.0, max_oversampling)))
