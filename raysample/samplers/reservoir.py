"""Reservoirs of walker states, and resampling within each of the independent groups that give the error bars.

A reservoir has the columns of a walker state and additional ones, with one row per recorded state.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from raysample.arrays import Array, Arrays

GROUP = "group"
WEIGHT = "pool_weight"  # initially the number of steps that the row represents
PRIORITY = "pool_priority"
_MAX_ROWS, _MIN_ROWS, _MAX_BYTES = 8192, 128, 2**24


def count_rows(reservoir: Arrays) -> int:
    return len(next(iter(reservoir.values()), ()))


def select_rows(reservoir: Arrays, rows: Array | slice) -> Arrays:
    return {name: column[rows] for name, column in reservoir.items()}


def concatenate_rows(reservoirs: Iterable[Arrays]) -> Arrays:
    nonempty = [reservoir for reservoir in reservoirs if reservoir]
    return {name: np.concatenate([table[name] for table in nonempty]) for name in nonempty[0]} if nonempty else {}


def compute_capacity(row_bytes: int) -> int:
    return min(max(_MAX_BYTES // row_bytes, _MIN_ROWS), _MAX_ROWS)


def subsample_rows(reservoir: Arrays, max_row_count: int) -> Arrays:
    """Select at most `max_row_count` rows by priority sampling, which keeps weighted sums unbiased.

    A row's priority is its weight divided by a uniform random number. Each retained weight is raised to at least the
    highest discarded priority.
    """
    if count_rows(reservoir) <= max_row_count:
        return reservoir
    order = np.argsort(-reservoir[PRIORITY], kind="stable")
    retained = select_rows(reservoir, np.sort(order[:max_row_count]))
    return retained | {WEIGHT: np.maximum(retained[WEIGHT], reservoir[PRIORITY][order[max_row_count]])}


def assign_groups(group_ids: Sequence[int], walker_count: int) -> Array:
    """Assign `group_ids` to walkers round-robin, so that every prefix of the walkers is also balanced."""
    return np.resize(np.array(group_ids, np.int32), walker_count)


def resample_walkers(
    reservoir: Arrays, group_ids: Sequence[int], walker_count: int, rng: np.random.Generator
) -> Arrays:
    """Copy each of `walker_count` walkers from a row of its group, with probability proportional to the weight."""
    labels, source_rows = assign_groups(group_ids, walker_count), np.zeros(walker_count, int)
    for group_id in np.unique(labels):
        rows, walker_indices = np.flatnonzero(reservoir[GROUP][:, 0] == group_id), np.flatnonzero(labels == group_id)
        cumulative_weights = np.cumsum(reservoir[WEIGHT][rows])
        # Systematic resampling reduces the variance of the copy counts.
        positions = (np.arange(len(walker_indices)) + rng.random()) * (cumulative_weights[-1] / len(walker_indices))
        source_rows[walker_indices] = rng.permutation(
            rows[np.searchsorted(cumulative_weights[:-1], positions, "right")]
        )
    return select_rows({name: column for name, column in reservoir.items() if name != WEIGHT}, source_rows)
