"""The ABF bias: a continuous surface, multilinear between the corners of the bins, so its force is a gradient."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from raysample.arrays import Array, Arrays, flatten_other_axes
from raysample.lanes import Table, Value, clip, where
from raysample.space.grid import Grid, GridPosition
from raysample.statistics.poisson import Edges, fit_surface

MAX_SLOPE = 25.0  # kT per bin. A steeper free energy is not flattened, because the bins cannot resolve it.
_EXTENSION_BINS = 3.5  # bins from an edge bin's centre over which its slope continues outside the grid
_UNVISITED_WEIGHT = 1e-4  # the fit weight of an unvisited bin, which makes the surface constant there


# Beyond `_EXTENSION_BINS`, the surface is flat, keeps its local slope, or takes the mean slope of that end of the axis.
Extension = Literal["limited", "unlimited", "separable"]


class SurfaceValue(NamedTuple):
    centre: Value  # the value at the centre of the bin
    delta: Value  # the value at the position, minus `centre`
    slopes: list[Value]  # per bin, along each axis


class Surface:
    def __init__(self, grid: Grid, extension: Extension = "limited") -> None:
        self.grid, self._extension = grid, extension

    def evaluate_cell(self, cell: GridPosition) -> SurfaceValue:
        """Kernel code: interpolate the tables of `create_tables` at `cell`."""
        offsets, continuations = [position.fraction - 0.5 for position in cell.axis_positions], []
        for axis_index, offset in enumerate(offsets):
            if not self.grid.axes[axis_index].is_periodic and self._extension != "unlimited":
                offsets[axis_index] = clip(offset, -_EXTENSION_BINS, _EXTENSION_BINS)
                if self._extension == "separable":
                    lower_slope, upper_slope = Table("end_slopes", 2).read_row(axis_index)
                    continuations.append((offset - offsets[axis_index]) * where(offset < 0, lower_slope, upper_slope))
        centre, *coefficients = Table("surface", 2 ** len(offsets)).read_row(cell.flat_index)

        def evaluate_polynomial(derivative_axis: int | None) -> Value:
            terms = [0.0 * centre, *coefficients]
            for axis_index in reversed(range(len(offsets))):
                pairs = zip(terms[::2], terms[1::2], strict=True)
                terms = [
                    slope if axis_index == derivative_axis else constant + slope * offsets[axis_index]
                    for constant, slope in pairs
                ]
            return terms[0]

        delta = sum(continuations, evaluate_polynomial(None))
        return SurfaceValue(centre, delta, [evaluate_polynomial(axis_index) for axis_index in range(len(offsets))])

    def create_tables(self, corner_values: Array) -> Arrays:
        tables = {"surface": self.create_table(corner_values)}
        if self._extension == "separable":
            corners = corner_values.reshape(self.grid.corner_grid.shape)
            slopes = (flatten_other_axes(np.diff(corners, axis=index), index) for index in range(corners.ndim))
            tables["end_slopes"] = np.array([rows[[0, -1]].mean(1) if len(rows) else np.zeros(2) for rows in slopes])
        return tables

    def _get_boundary_values(self, corners: Array, axis_index: int) -> tuple[Array, Array]:
        """Return the values of `corners` at each bin's lower and upper boundary along `axis_index`."""
        bins = np.arange(self.grid.shape[axis_index])
        return corners.take(bins, axis_index), corners.take(bins + 1, axis_index, mode="wrap")

    def create_table(self, corner_values: Array) -> Array:
        """Return the coefficients of each bin's polynomial in the offsets from its centre."""
        terms = [corner_values.reshape(self.grid.corner_grid.shape)]
        for axis_index in range(len(self.grid.axes)):
            boundaries = (self._get_boundary_values(term, axis_index) for term in terms)
            terms = [coefficient for low, high in boundaries for coefficient in ((low + high) / 2, high - low)]
        return np.reshape(terms, (len(terms), -1)).T

    def compute_centre_values(self, corner_values: Array) -> Array:
        means = corner_values.reshape(self.grid.corner_grid.shape)
        for axis_index in range(len(self.grid.axes)):
            means = np.add(*self._get_boundary_values(means, axis_index)) / 2
        return means.ravel()

    def compute_mean_weights(self, corner_values: Array) -> Array:
        """Return the approximate mean of exp(-delta) over each bin."""
        slopes = self.create_table(corner_values)[:, 2 ** np.arange(len(self.grid.axes))]
        half_slopes = np.maximum(abs(slopes) / 2, 1e-6)
        return np.asarray((np.sinh(half_slopes) / half_slopes).prod(1))

    def fit_forces(self, forces: Array, fit_weights: Array, previous: Array) -> Array:
        """Return the corner values whose slopes best match each bin's `forces`, in least squares with `fit_weights`."""
        edges = self._create_edges(forces, fit_weights + _UNVISITED_WEIGHT)
        return np.asarray(fit_surface(edges, previous[None], self.grid.corner_grid.shape, rough=True)[0])

    def _create_edges(self, forces: Array, weights: Array) -> Iterator[Edges]:
        """Each edge gets the weighted mean of the parallel force component over all adjacent bins."""
        for axis_index in range(len(self.grid.axes)):
            sums = np.reshape([weights, weights * forces[:, axis_index]], (2, *self.grid.shape))
            for other_index, axis in enumerate(self.grid.axes):
                if other_index != axis_index:
                    padding = [
                        (0, int(dimension == 1 + other_index and not axis.is_periodic))
                        for dimension in range(sums.ndim)
                    ]
                    sums = np.pad(sums, padding)
                    sums += np.roll(sums, 1, 1 + other_index)
            weight, weighted_force = sums.reshape(2, -1)
            yield Edges(*self.grid.corner_grid.get_neighbour_pairs(axis_index), weight, (weighted_force / weight)[None])
