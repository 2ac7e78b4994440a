"""The multicolumn grids of Colvars: writing .pmf, .grad and .count, and reading the last two."""

import io
import warnings
from pathlib import Path

import numpy as np

from raysample.arrays import Array
from raysample.errors import InputError
from raysample.formats.corner_grid import CornerGrid, create_mesh_points, require_same_grid
from raysample.formats.text import read_text
from raysample.limits import MAX_FILE_BYTES
from raysample.space.grid import Axis, Grid

SUFFIXES = ".pmf", ".grad", ".count"


def _format_grid(grid: Grid, values: Array, value_format: str) -> str:
    file = io.StringIO()
    file.write(f"# {len(grid.axes)}\n")
    for axis in grid.axes:
        file.write(f"# {axis.low:21.14e} {axis.bin_width:21.14e} {axis.bin_count:10d}  {int(axis.is_periodic)}\n")
    rows = np.column_stack([create_mesh_points([axis.centres for axis in grid.axes]), values])
    formats = ["%21.14e"] * len(grid.axes) + [value_format] * (rows.shape[1] - len(grid.axes))
    for block in rows.reshape(-1, grid.shape[-1], rows.shape[1]):
        file.write("\n")
        np.savetxt(file, block, formats)
    return file.getvalue()


def format_colvars_files(corners: CornerGrid) -> dict[str, str]:
    """Return the file contents by suffix."""
    texts = (
        _format_grid(corners.grid.corner_grid, np.where(corners.has_data, corners.spline_values, np.nan), "%21.14e"),
        _format_grid(corners.grid, corners.gradients, "%21.14e"),
        _format_grid(corners.grid, corners.counts, "%21d"),
    )
    return dict(zip(SUFFIXES, texts, strict=True))


def get_path_prefix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix in (*SUFFIXES, ".zcount") else path


def _parse_header(path: Path, lines: list[str]) -> Grid:
    rows = [line.strip().removeprefix("#").split() for line in lines if line.lstrip().startswith("#")]
    try:
        ((cv_count,), *axis_rows) = rows
        axes = [
            Axis(f"CV {number}", float(low), float(low) + float(width) * int(bins), int(bins), bool(int(periodic)))
            for number, (low, width, bins, periodic) in enumerate(axis_rows[: int(cv_count)], 1)
        ]
    except ValueError:
        axes = []
    if not axes or len(axes) != int(cv_count):
        raise InputError(
            f"{path} does not start like a Colvars grid: '# DIMENSIONS', then '# LOWER WIDTH BINS PERIODIC' for each"
        )
    return Grid(tuple(axes))


def _read_values(path: Path, grid: Grid, column_count: int) -> Array:
    lines = read_text(path, MAX_FILE_BYTES).splitlines()
    require_same_grid(grid, _parse_header(path, lines), path)
    try:
        with warnings.catch_warnings(action="ignore"):  # an empty file is reported below
            rows = np.loadtxt(lines, ndmin=2)
    except ValueError as error:
        raise InputError(f"cannot read the numbers in {path}: {str(error).partition(';')[0]}") from None
    cv_count = len(grid.axes)
    if not len(rows) or len(rows) % grid.size or rows.shape[1] != cv_count + column_count:
        raise InputError(
            f"{path} has {len(rows):,} rows of {rows.shape[1]} numbers, "
            f"and its grid needs {grid.size:,} rows of {cv_count + column_count}"
        )
    rows = rows[-grid.size :]  # a .hist file repeats the complete grid for each output time
    offsets = (rows[:, :cv_count] - create_mesh_points([axis.centres for axis in grid.axes])) / [
        axis.bin_width for axis in grid.axes
    ]
    for reason, is_invalid in (
        ("is not at the centre of the next bin", ~(abs(offsets) < 0.25).all(1)),
        ("has a value that is not finite", ~np.isfinite(rows).all(1)),
    ):
        if is_invalid.any():
            raise InputError(f"{path}: row {is_invalid.argmax() + 1} {reason}")
    return rows[:, cv_count:]


def read_colvars(path: Path, grid: Grid) -> tuple[Array, Array]:
    """Read the (bin, CV) gradients and the counts, which must be on `grid`. `path` is either file or their prefix."""
    prefix = str(get_path_prefix(path)) + ".czar" * (path.suffix == ".zcount")
    # The CZAR estimate of extended ABF corresponds to the counts of the CV, not of the extended variable.
    count_path = Path(f"{prefix.removesuffix('.czar')}.zcount" if prefix.endswith(".czar") else f"{prefix}.count")
    gradients, counts = (
        _read_values(Path(f"{prefix}.grad"), grid, len(grid.axes)),
        _read_values(count_path, grid, 1)[:, 0],
    )
    if (counts < 0).any() or not counts.any():
        raise InputError(f"{count_path} has {'a negative count' if counts.any() else 'no samples'}")
    return gradients, counts
