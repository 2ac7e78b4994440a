"""The grid of an exported Dataset, and its values at the corners of the bins."""

import numpy as np
import xarray as xr

from raysample.analysis.regions import interpolate_surface
from raysample.analysis.shapes import is_grid
from raysample.arrays import flatten_other_axes
from raysample.errors import InputError
from raysample.formats.corner_grid import CornerGrid, compute_bin_edges, create_mesh_points
from raysample.space.grid import Axis, Grid


def extract_grid(dataset: xr.Dataset) -> Grid:
    if not is_grid(dataset):
        raise InputError("this result is not on one grid; choose its CVs with --cv")
    coordinates = [dataset[name] for name in next(iter(dataset.values())).dims]
    return Grid(
        tuple(Axis(str(c.name), c.attrs["min"], c.attrs["max"], c.size, bool(c.attrs["periodic"])) for c in coordinates)
    )


def crop_to_data(free_energy: xr.Dataset) -> xr.Dataset:
    """Remove the leading and trailing bins without data from each non-periodic axis."""
    axes, has_data = extract_grid(free_energy).axes, free_energy["free_energy"].notnull().values
    for axis_index, axis in enumerate(axes):
        indices = np.flatnonzero(flatten_other_axes(has_data, axis_index).any(1))
        if len(indices) > 1 and not axis.is_periodic:  # a spline needs two bins
            start, stop = indices[0], indices[-1] + 1
            low, high = np.linspace(axis.low, axis.high, axis.bin_count + 1)[[start, stop]]
            cropped = free_energy.isel({axis.name: slice(start, stop)})
            free_energy = cropped.assign_coords({axis.name: cropped[axis.name].assign_attrs(min=low, max=high)})
    return free_energy


def create_corner_grid(free_energy: xr.Dataset) -> CornerGrid:
    kT = free_energy.attrs["kT"]
    grid, bin_values = extract_grid(free_energy), free_energy["free_energy"].values.ravel() / kT
    is_sampled = np.isfinite(bin_values)
    if not is_sampled.any():
        raise InputError("no bin of this free energy has data yet; sample for longer")
    corner_values = kT * interpolate_surface(
        grid,
        grid.fill_missing_bins(bin_values, is_sampled),
        create_mesh_points([compute_bin_edges(axis) for axis in grid.axes]),
    )
    is_known = np.zeros(len(corner_values), bool)
    is_known[grid.get_corner_indices()[is_sampled]] = True
    counts = np.where(is_sampled, np.maximum(free_energy["count"].values.ravel(), 1), 0)
    return CornerGrid(grid, counts, corner_values - corner_values[is_known].min(), is_known)
