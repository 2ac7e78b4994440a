"""Round trips along each CV, which show that the walkers have decorrelated from their initial states."""

from collections.abc import Sequence

import numpy as np

from raysample.arrays import Array, flatten_other_axes
from raysample.lanes import Local, PerWalker, Sums, Table, Value, parameter, rint, where
from raysample.space.grid import AxisPosition, Grid, wrap_periodic

_STATE_WIDTH = 3  # for each axis: the last visited end, the last position, and the unwrapped displacement


def compute_trip_thresholds(grid: Grid, visited: Array) -> Array:
    """Return for each axis, in bins: an origin, the thresholds of the outer tenths, and whether it is a full circle."""
    thresholds = np.tile([0.0, -np.inf, np.inf, 0.0], (max(len(grid.axes), 1), 1))
    for dim, axis in enumerate(grid.axes):
        sampled = np.flatnonzero(flatten_other_axes(visited.reshape(grid.shape), dim).any(1))
        if len(sampled) < 2:
            continue
        low, high, origin = sampled[0], sampled[-1] + 1, 0.0
        if axis.is_periodic:  # the sampled arc begins after the widest gap
            gaps = np.diff(sampled, prepend=sampled[-1] - axis.bin_count)
            origin = sampled[gaps.argmax()] - (gaps.max() - 1) / 2
            low, high = (gaps.max() - 1) / 2, axis.bin_count - (gaps.max() - 1) / 2
        margin = max((high - low) / 10, 0.75)
        thresholds[dim] = (origin, low + margin, high - margin, axis.is_periodic and len(sampled) == axis.bin_count)
    return thresholds


def create_trip_state(grid: Grid, walker_count: int) -> Array:
    return np.zeros((walker_count, _STATE_WIDTH * len(grid.axes)))


class RoundTripCounter:
    """Kernel code that counts the round trips along each axis of `grid`."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._state = PerWalker("trip_state", _STATE_WIDTH * len(grid.axes))
        self._trips = [Local.from_value(0.0) for _ in grid.axes]

    def record_sample(self, cells: Sequence[AxisPosition]) -> None:
        state = self._state
        for dim, (axis, cell) in enumerate(zip(self._grid.axes, cells, strict=True)):
            origin, low, high, is_circle = Table("trip_marks", 4).read_row(dim)
            position, bin_count, offset = (
                cell.bin_index + cell.fraction,
                parameter(axis.bin_count),
                _STATE_WIDTH * dim,
            )
            shifted = wrap_periodic(position - origin, 0.0, bin_count) if axis.is_periodic else position
            end = where(shifted < low, -1.0, where(shifted > high, 1.0, state[offset]))
            increment = where(end * state[offset] < 0, 0.5, 0.0)
            state[offset] = end
            if axis.is_periodic:
                delta = position - state[offset + 1]
                winding = state[offset + 2] + (delta - bin_count * rint(delta / bin_count))
                increment = where(is_circle > 0, where(abs(winding) >= bin_count, 1.0, 0.0), increment)
                state[offset + 1], state[offset + 2] = position, where(abs(winding) >= bin_count, 0.0, winding)
            self._trips[dim].value += increment

    def flush_sums(self, is_counted: Value) -> None:
        for dim, trips in enumerate(self._trips):
            Sums("trips", 1).add_terms(dim, [where(is_counted, trips.value, 0.0)])
