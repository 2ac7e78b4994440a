"""A free energy in the layout of other programs: values at the bin corners, and gradients per bin."""

from typing import NamedTuple

import numpy as np

from raysample.arrays import Array
from raysample.errors import InputError
from raysample.space.grid import Axis, Grid


def compute_bin_edges(axis: Axis) -> Array:
    """A periodic `axis` omits the last edge, which equals the first."""
    return np.linspace(axis.low, axis.high, axis.bin_count + 1)[: axis.bin_count + 1 - axis.is_periodic]


def create_mesh_points(axis_values: list[Array]) -> Array:
    """Return the Cartesian product as a (point, CV) array, with the last CV varying fastest."""
    return np.stack(np.meshgrid(*axis_values, indexing="ij"), -1).reshape(-1, len(axis_values))


class CornerGrid(NamedTuple):
    """Values are in the units of the free energy and of the CVs."""

    grid: Grid
    counts: Array  # (bin,), and zero without data
    spline_values: Array  # (corner,): extrapolated as a constant where there are no data
    has_data: Array  # (corner,): whether an adjacent bin has data

    @property
    def values(self) -> Array:
        """A finite value at every corner. Corners without data take the maximum, so they never form a basin."""
        return np.where(self.has_data, self.spline_values, self.spline_values[self.has_data].max())

    @property
    def gradients(self) -> Array:
        """(bin, CV): the mean derivative across each bin, and zero for bins without data."""
        grid, corners = self.grid, self.spline_values[self.grid.get_corner_indices()]
        derivatives = [
            np.diff(corners, axis=1 + dimension).reshape(grid.size, -1).mean(1) / axis.bin_width
            for dimension, axis in enumerate(grid.axes)
        ]
        return np.where(self.counts[:, None] > 0, np.stack(derivatives, 1), 0.0)


def require_same_grid(grid: Grid, other: Grid, source: object) -> None:
    """Raise InputError unless `other` equals `grid`, up to the rounding of numbers in a file."""

    def is_equal(expected: Axis, actual: Axis) -> bool:
        is_close = all(
            abs(diff) < 0.01 * expected.bin_width for diff in (expected.low - actual.low, expected.high - actual.high)
        )
        return is_close and (expected.bin_count, expected.is_periodic) == (actual.bin_count, actual.is_periodic)

    if len(grid.axes) != len(other.axes) or not all(
        is_equal(*pair) for pair in zip(grid.axes, other.axes, strict=True)
    ):
        actual_text, expected_text = ("; ".join(axis.format_summary() for axis in g.axes) for g in (other, grid))
        raise InputError(f"{source} is on another grid. It has {actual_text}. This run has {expected_text}")
