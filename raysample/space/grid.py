"""Bins along one or more collective variables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.ndimage import distance_transform_edt

from raysample.arrays import Array
from raysample.lanes import Kind, Operand, Value, as_value, clip, floor, maximum, parameter, rint

# A few single-precision ulp, so that a lattice's level on the edge between two bins falls in the upper one.
_EDGE_SCALE = 1 + 2.0**-22
_CONTRACTION = 2.0**-19  # relative contraction toward a pivot: above a CV's rounding error, far below any error bar


def wrap_periodic(x: Value, low: Operand, period: Operand) -> Value:
    return x - period * floor((x - low) / period)


class AxisPosition(NamedTuple):
    """The position of a value on an axis. Outside the grid, `bin_index` is that of the nearest bin."""

    bin_index: Value
    fraction: Value  # 0 to 1 within the bin, and outside that range outside the grid
    is_inside: Value
    outside_distance: Value  # the distance from the grid, in bins


@dataclass(frozen=True)
class Axis:
    """Equal bins from `low` to `high`. If `is_discrete`, the variable takes only the values at the bin centres."""

    name: str
    low: float
    high: float
    bin_count: int
    is_periodic: bool = False
    is_discrete: bool = False
    units: str = ""

    @property
    def bin_width(self) -> float:
        return (self.high - self.low) / self.bin_count

    @property
    def centres(self) -> Array:
        return self.low + (np.arange(self.bin_count) + 0.5) * self.bin_width

    def format_summary(self) -> str:
        if self.is_discrete:
            return f"{self.name}: {self.bin_count} levels from {self.centres[0]:g} to {self.centres[-1]:g}"
        high = f"{self.high:g} {self.units}".strip()
        return f"{self.name}: {self.bin_count} bins from {self.low:g} to {high}{', periodic' * self.is_periodic}"

    def locate_bin(self, value: Value, pivot: float | None = None) -> AxisPosition:
        """Locate `value`. `pivot` lies between a continuous variable's extremes, and biases the rounding toward it.

        An extreme on the edge of a bin, such as sin(x) = 1, thus puts no sample in the unreachable bin beyond.
        """
        low, bin_count = parameter(self.low), parameter(self.bin_count)
        if pivot is None:
            position = (value - low) * parameter(_EDGE_SCALE / self.bin_width)
        else:
            offset = _CONTRACTION * (pivot - self.low) / self.bin_width
            position = (value - low) * parameter((1 - _CONTRACTION) / self.bin_width) + parameter(offset)
        if self.is_periodic:
            position = wrap_periodic(position, 0.0, bin_count)
        index = clip(position, 0.0, bin_count - 0.5).cast_to(Kind.INT)
        fraction = position - index.cast_to(Kind.REAL)
        if self.is_periodic:
            return AxisPosition(index, fraction, as_value(True, Kind.BOOL), as_value(0.0))
        is_inside = (value >= low) & (value <= parameter(self.high))
        return AxisPosition(index, fraction, is_inside, maximum(maximum(-position, position - bin_count), 0.0))

    def compute_separation(self, a: Value, b: Value) -> Value:
        """Return a - b in bins, using the minimum image on a periodic axis."""
        delta = (a - b) * parameter(1 / self.bin_width)
        return (
            delta - parameter(self.bin_count) * rint(delta * parameter(1 / self.bin_count))
            if self.is_periodic
            else delta
        )


class GridPosition(NamedTuple):
    flat_index: Value  # the index in the flattened grid
    is_inside: Value
    axis_positions: list[AxisPosition]


@dataclass(frozen=True)
class Grid:
    axes: tuple[Axis, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.bin_count for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def corner_grid(self) -> Grid:
        """The grid whose bins are centred on the corners of this grid's bins."""
        return Grid(
            tuple(
                Axis(
                    axis.name,
                    axis.low - axis.bin_width / 2,
                    axis.high + axis.bin_width * (0.5 - axis.is_periodic),
                    axis.bin_count + 1 - axis.is_periodic,
                    axis.is_periodic,
                )
                for axis in self.axes
            )
        )

    def locate_bin(self, values: Sequence[Value]) -> GridPosition:
        return self.combine_positions([axis.locate_bin(value) for axis, value in zip(self.axes, values, strict=True)])

    def combine_positions(self, positions: list[AxisPosition]) -> GridPosition:
        index, is_inside = as_value(0, Kind.INT), as_value(True, Kind.BOOL)
        for axis, position in zip(self.axes, positions, strict=True):
            index, is_inside = (
                index * parameter(axis.bin_count, Kind.INT) + position.bin_index,
                is_inside & position.is_inside,
            )
        return GridPosition(index, is_inside, positions)

    def get_neighbour_pairs(self, axis_index: int) -> tuple[Array, Array]:
        """Return the flat indices of the lower and the upper bin of each adjacent pair along `axis_index`."""
        index = np.arange(self.size).reshape(self.shape)
        axis = self.axes[axis_index]
        lower = np.arange(axis.bin_count - 1 + axis.is_periodic)
        return index.take(lower, axis_index).ravel(), index.take((lower + 1) % axis.bin_count, axis_index).ravel()

    def get_corner_indices(self) -> Array:
        """Return each bin's corners as flat indices into `corner_grid`, with shape (bin, 2, ..., 2)."""
        axis_count = len(self.axes)
        bins = np.indices(self.shape).reshape(axis_count, -1, *[1] * axis_count)
        offsets = np.indices([2] * axis_count)[:, None]
        return np.asarray(np.ravel_multi_index(tuple(bins + offsets), self.corner_grid.shape, mode="wrap"))

    def find_nearest_bins(self, is_known: Array) -> tuple[Array, Array]:
        """For each bin, return the flat index of the nearest bin where `is_known` is true, and its distance in bins."""
        if is_known.all() or not is_known.any():
            return np.arange(self.size), np.where(is_known, 0.0, np.inf)
        distance, indices = distance_transform_edt(~is_known.reshape(self.shape), return_indices=True)
        return np.ravel_multi_index(tuple(indices), self.shape).ravel(), distance.ravel()

    def fill_missing_bins(self, values: Array, is_known: Array) -> Array:
        """Return the flat `values`, with each bin where `is_known` is false copied from the nearest known bin."""
        return np.asarray(values[self.find_nearest_bins(is_known)[0]])
