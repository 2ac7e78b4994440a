"""A free energy as a PLUMED grid, which its action EXTERNAL reads."""

import io
import logging
import math
import re

import numpy as np
from scipy.interpolate import CubicSpline

from raysample.arrays import Array
from raysample.formats.corner_grid import CornerGrid, compute_bin_edges, create_mesh_points

VALUE_FIELD = "fes.bias"  # EXTERNAL requires its action label before the dot
_BOUNDS = {"-pi": -math.pi, "pi": math.pi, "2*pi": 2 * math.pi}
log = logging.getLogger(__name__)


def _select_field_names(names: list[str]) -> list[str]:
    """Return `names` if each is a valid PLUMED identifier, and otherwise cv1, cv2 and so on."""
    if all(re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII) and name != VALUE_FIELD for name in names):
        return names
    fields = [f"cv{number}" for number in range(1, len(names) + 1)]
    log.warning("the CV names %s are not valid in PLUMED, so the file calls them %s", names, ", ".join(fields))
    return fields


def _format_bound(value: float) -> str:
    """Write pi symbolically: PLUMED compares the bounds of a periodic grid with those of its CV as strings."""
    return next((symbol for symbol, number in _BOUNDS.items() if math.isclose(value, number)), f"{value:.15g}")


def _compute_derivative(corners: CornerGrid, dimension: int) -> Array:
    axis, values = corners.grid.axes[dimension], corners.spline_values.reshape(corners.grid.corner_grid.shape)
    edge_values = values.take(range(axis.bin_count + 1), dimension, mode="wrap")
    edges = np.linspace(axis.low, axis.high, axis.bin_count + 1)
    spline = CubicSpline(edges, edge_values, dimension, "periodic" if axis.is_periodic else "not-a-knot")
    return np.where(corners.has_data, spline(compute_bin_edges(axis), 1).ravel(), 0.0)


def format_plumed_grid(corners: CornerGrid, units: list[str]) -> str:
    """`units` are those of the CVs. PLUMED's angles are in radians."""
    axes, shape = corners.grid.axes, corners.grid.corner_grid.shape
    names = _select_field_names([axis.name for axis in axes])
    scales = [math.pi / 180 if unit.startswith("deg") else 1.0 for unit in units]
    file = io.StringIO()
    file.write(f"#! FIELDS {' '.join([*names, VALUE_FIELD, *(f'der_{name}' for name in names)])}\n")
    for name, axis, scale, size in zip(names, axes, scales, shape, strict=True):
        bounds = {"min": _format_bound(axis.low * scale), "max": _format_bound(axis.high * scale)}
        for key, value in (bounds | {"nbins": str(size), "periodic": str(axis.is_periodic).lower()}).items():
            file.write(f"#! SET {key}_{name} {value}\n")
    derivatives = [_compute_derivative(corners, dimension) / scale for dimension, scale in enumerate(scales)]
    rows = np.column_stack(
        [create_mesh_points([compute_bin_edges(axis) for axis in axes]) * scales, corners.values, *derivatives]
    )
    row_order = np.arange(len(rows)).reshape(shape).T.reshape(-1, shape[0])
    for index, block in enumerate(row_order):
        file.write("\n" * (index > 0))
        for row, has_data in zip(rows[block], corners.has_data[block], strict=True):
            file.write(" ".join(f"{number:21.14e}" for number in row) + ("\n" if has_data else " # no data\n"))
    return file.getvalue()
