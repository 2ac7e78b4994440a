"""Integration over boxes in CV space, and interpolation of a surface between bin centres."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from raysample.analysis.partial_bins import integrate_partial_bin
from raysample.arrays import Array
from raysample.errors import InputError, format_suggestion
from raysample.space.grid import Axis, Grid
from raysample.statistics.log_sums import compute_log_sum

Region = Mapping[str, tuple[float, float]]
type Interval = tuple[float, float]  # in bins, from the low end of an axis
_PADDING = 4  # bins repeated on each side of a periodic axis


def _convert_to_intervals(axis: Axis, low: float, high: float) -> list[Interval]:
    """Return the range from `low` to `high` as ascending intervals. On a periodic axis it may wrap around."""
    ranges, period = [(low, high)], axis.high - axis.low
    if axis.is_periodic:
        length = min(high - low, period) if high > low else (high - low) % period
        low = axis.low + (low - axis.low) % period if length < period else axis.low
        ranges = [(low - period, low - period + length), (low, low + length)]
    bounds = np.clip((np.array(ranges, float) - axis.low) / axis.bin_width, 0, axis.bin_count).round(9)
    if axis.is_discrete:  # All states of a bin are at its centre, so the bin is entirely inside or outside.
        bounds = np.column_stack([np.ceil(bounds[:, 0] - 0.5), np.floor(bounds[:, 1] + 0.5)])
    return [(start, end) for start, end in bounds.tolist() if end > start]


def _complement_intervals(axis: Axis, intervals: Sequence[Interval]) -> list[Interval]:
    bounds = [0.0, *(bound for interval in intervals for bound in interval), float(axis.bin_count)]
    return [(start, end) for start, end in zip(bounds[::2], bounds[1::2], strict=True) if end > start]


def _integrate_axis(log_weight: Array, axis: Axis, intervals: Sequence[Interval], lower_order: bool) -> Array:
    """Return ln of the weight within `intervals` of the last dimension of `log_weight`, which is `axis`."""
    log_terms = [log_weight[..., :0]]
    for start, end in intervals:
        log_terms.append(log_weight[..., math.ceil(start) : math.floor(end)])
        for index in {math.floor(bound) for bound in (start, end) if bound % 1}:
            limits = max(start - index, 0.0), min(end - index, 1.0)
            log_terms.append(integrate_partial_bin(log_weight, index, limits, axis.is_periodic, lower_order)[..., None])
    return compute_log_sum(np.concatenate(log_terms, -1))


def _integrate_box(grid: Grid, log_weight: Array, box: Sequence[Sequence[Interval]], lower_order: bool) -> Array:
    """The axes without a bound inside a bin are summed first, which reduces the noise in the partial-bin fits."""
    order = sorted(range(len(box)), key=lambda dim: not (np.array(box[dim]) % 1).any())
    result = log_weight.reshape(-1, *grid.shape).transpose(0, *(1 + dim for dim in order))
    for dim in reversed(order):
        result = _integrate_axis(result, grid.axes[dim], box[dim], lower_order)
    return result


def integrate_region(
    grid: Grid, log_weight: Array, region: Region, *, complement: bool = False, lower_order: bool = False
) -> Array:
    """Return ln of the weight in `region`, or in its complement, for each row of the (replicate, bin) `log_weight`.

    `lower_order` integrates partial bins with a smaller stencil, so that the caller can estimate the integration error.
    """
    names = [axis.name for axis in grid.axes]
    if unknown := region.keys() - set(names):
        name = unknown.pop()
        raise InputError(f"a region names the unknown CV {name!r}. {format_suggestion(name, names)}")
    inside = [_convert_to_intervals(axis, *region.get(axis.name, (axis.low, axis.high))) for axis in grid.axes]
    boxes = [inside]
    if complement:  # Sum disjoint boxes, since subtraction from the total would lose precision by cancellation.
        full_ranges = [[(0.0, float(axis.bin_count))] for axis in grid.axes]
        boxes = [
            [*inside[:dim], _complement_intervals(axis, inside[dim]), *full_ranges[dim + 1 :]]
            for dim, axis in enumerate(grid.axes)
        ]
    log_terms = [_integrate_box(grid, log_weight, box, lower_order) for box in boxes]
    return compute_log_sum(np.reshape(log_terms, (len(boxes), len(log_weight))).T)


def _pad_periodic_axes(grid: Grid, values: Array) -> Array:
    for dim in (dim for dim, axis in enumerate(grid.axes) if axis.is_periodic):
        values = values.take(range(-_PADDING, grid.axes[dim].bin_count + _PADDING), dim, mode="wrap")
    return values


def _wrap_points(grid: Grid, points: Array) -> Array:
    points = points.copy()
    for dim, axis in enumerate(grid.axes):
        if axis.is_periodic:
            points[:, dim] = axis.low + (points[:, dim] - axis.low) % (axis.high - axis.low)
    return points


def _create_padded_spline(grid: Grid, coefficients: Array) -> Callable[[Array], Array]:
    from scipy.interpolate import NdBSpline, make_interp_spline

    knots, degrees = [], []
    for dim, axis in enumerate(grid.axes):
        centres = axis.low + (np.arange(coefficients.shape[dim]) + 0.5 - _PADDING * axis.is_periodic) * axis.bin_width
        spline = make_interp_spline(centres, coefficients, k=min(3, len(centres) - 1), axis=dim)
        coefficients = np.moveaxis(spline.c, 0, dim)
        knots.append(spline.t)
        degrees.append(spline.k)
    surface = NdBSpline(tuple(knots), coefficients, tuple(degrees))
    return lambda points: surface(np.nan_to_num(_wrap_points(grid, points)))


def create_spline(grid: Grid, values: Array) -> Callable[[Array], Array]:
    """Return a function of rows of points that interpolates `values`, which are given at the bin centres."""
    return _create_padded_spline(grid, _pad_periodic_axes(grid, values))


def interpolate_surface(grid: Grid, free_energy: Array, points: Array) -> Array:
    """Interpolate the binned `free_energy` at `points`, in kT. Return NaN outside the grid and in bins without data."""
    is_known = np.isfinite(free_energy)
    values = _pad_periodic_axes(grid, grid.fill_missing_bins(free_energy, is_known).reshape(grid.shape))
    points, is_inside, bins = _wrap_points(grid, points), np.ones(len(points), bool), []
    for dim, axis in enumerate(grid.axes):
        is_inside &= (points[:, dim] >= axis.low) & (points[:, dim] <= axis.high)
        bins.append(
            np.clip(np.nan_to_num((points[:, dim] - axis.low) / axis.bin_width), 0, axis.bin_count - 1).astype(int)
        )
    # A bin's free energy is -ln of the mean of exp(-A) over the bin, so remove the slope and curvature terms.
    centre_values = values.copy()
    for dim in (dim for dim, bin_count in enumerate(values.shape) if bin_count > 2):
        slope = np.gradient(values, axis=dim, edge_order=2)
        half_slope = np.maximum(abs(slope), 1e-6) / 2
        centre_values += (
            half_slope + np.log(-np.expm1(-2 * half_slope) / (2 * half_slope)) - np.gradient(slope, axis=dim) / 24
        )
    surface = _create_padded_spline(grid, centre_values)(points)
    return np.where(is_inside & is_known[np.ravel_multi_index(bins, grid.shape)], surface, np.nan)
