"""Exports a free energy in the grid formats of Colvars and PLUMED."""

import logging
from pathlib import Path

import xarray as xr

from raysample.analysis.dataset_grid import create_corner_grid, crop_to_data
from raysample.errors import InputError
from raysample.formats.colvars import format_colvars_files, get_path_prefix
from raysample.formats.plumed import format_plumed_grid

log = logging.getLogger(__name__)


def format_grid_files(free_energy: xr.Dataset, program: str, path: Path) -> dict[Path, str]:
    """Return the text of each file, the free-energy file first. For Colvars, `path` is the prefix of three files."""
    if program not in ("colvars", "plumed"):
        raise InputError(f"a grid's format is 'colvars' or 'plumed', not {program!r}")
    corners = create_corner_grid(crop_to_data(free_energy) if program == "plumed" else free_energy)
    if empty_bin_count := int(free_energy["free_energy"].isnull().sum()):
        log.warning("%d bins have no data; the file marks or omits them", empty_bin_count)
    if program == "plumed":
        return {
            path: format_plumed_grid(
                corners, [free_energy[axis.name].attrs.get("units", "") for axis in corners.grid.axes]
            )
        }
    return {Path(f"{get_path_prefix(path)}{suffix}"): text for suffix, text in format_colvars_files(corners).items()}
