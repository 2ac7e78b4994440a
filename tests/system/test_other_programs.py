"""PLUMED, and Colvars inside LAMMPS, read the exported grid files."""

import subprocess

import numpy as np
import pytest
from surfaces import PERIODICITY_CASES, create_surface

from raysample.analysis.dataset_grid import extract_grid
from raysample.analysis.grid_export import format_grid_files
from raysample.formats.colvars import read_colvars

pytestmark = [pytest.mark.system, pytest.mark.parametrize("periodic", PERIODICITY_CASES)]
_LAMMPS = """
atom_modify map array
region all block -5 5 -5 5 -5 5
create_box 1 all
create_atoms 1 single 0 0 0
mass 1 1
fix colvars all colvars colvars.in output actual
run 0
"""
_COLVAR = """
colvar {{
  name {axis.name}
  lowerBoundary {axis.low}
  upperBoundary {axis.high}
  width {axis.bin_width}
  distanceZ {{
    main {{ atomNumbers 1 }}
    ref {{ dummyAtom (0, 0, 0) }}
    axis {direction}
    oneSiteTotalForce on
    {period}
  }}
}}
"""


def export_surface(periodic, program, path):
    dataset, compute_exact = create_surface(periodic)
    for file_path, text in format_grid_files(dataset, program, path).items():
        file_path.write_text(text)
    return extract_grid(dataset), compute_exact


def run_command(directory, *command):
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_plumed_reproduces_surface_at_and_between_grid_nodes(tmp_path, periodic):
    grid, compute_exact = export_surface(periodic, "plumed", tmp_path / "fes.dat")
    names, nodes = [axis.name for axis in grid.axes], np.loadtxt(tmp_path / "fes.dat")
    to_degrees = np.where(periodic, 180 / np.pi, 1)
    low, high = np.array([(axis.low, axis.high) for axis in grid.axes]).T / to_degrees
    random_points = np.random.default_rng(1).uniform(low, high, (200, len(names)))
    points = np.vstack([np.clip(nodes[:, : len(names)], low + 1e-10, high - 1e-10), random_points])
    periodic_names = [name for name, is_periodic in zip(names, periodic, strict=True) if is_periodic]
    header = [
        f"FIELDS time {' '.join(names)}",
        *(f"SET {bound}" for n in periodic_names for bound in (f"min_{n} -pi", f"max_{n} pi")),
    ]
    rows = np.column_stack([np.arange(len(points)), points])
    np.savetxt(tmp_path / "points", rows, "%.12f", header="\n".join(header), comments="#! ")
    actions = [f"{name}: READ FILE=points VALUES={name} IGNORE_FORCES" for name in names]
    actions += [f"fes: EXTERNAL ARG={','.join(names)} FILE=fes.dat", "PRINT ARG=fes.bias FILE=actual FMT=%.10f"]
    (tmp_path / "plumed.dat").write_text("\n".join(actions) + "\n")
    run_command(tmp_path, "plumed", "driver", "--noatoms", "--plumed", "plumed.dat")
    actual = np.loadtxt(tmp_path / "actual")[:, 1]
    values = compute_exact(points * to_degrees)
    residuals = abs(actual[: len(nodes)] - nodes[:, len(names)]), abs(actual - (values - values[: len(nodes)].min()))
    print(f"PLUMED is within {residuals[0].max():.1e} of the file, and {residuals[1].max():.1e} of the formula")
    assert residuals[0].max() < 1e-7 and residuals[1].max() < 0.03


def test_colvars_reproduces_gradients_counts_and_surface(tmp_path, periodic):
    grid, _ = export_surface(periodic, "colvars", tmp_path / "exported")
    colvars = [
        _COLVAR.format(axis=axis, direction=direction, period="period 360" * axis.is_periodic)
        for axis, direction in zip(grid.axes, ("(1, 0, 0)", "(0, 1, 0)"), strict=False)
    ]
    names = " ".join(axis.name for axis in grid.axes)
    abf = f"abf {{\n  colvars {names}\n  inputPrefix exported\n  fullSamples 1\n}}\n"
    (tmp_path / "colvars.in").write_text("".join(colvars) + abf)
    (tmp_path / "lammps.in").write_text(_LAMMPS)
    run_command(tmp_path, "lmp", "-in", "lammps.in")
    for expected, actual in zip(*(read_colvars(tmp_path / name, grid) for name in ("exported", "actual")), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-10)
    expected, actual = (np.loadtxt(tmp_path / f"{name}.pmf") for name in ("exported", "actual"))
    np.testing.assert_allclose(actual[:, :-1], expected[:, :-1], atol=1e-10)
    max_residual = abs(actual - expected)[:, -1].max()
    print(f"the surface that Colvars integrates is within {max_residual:.1e} of the exported one")
    assert max_residual < (1e-10 if len(periodic) == 1 else 0.05)  # in two dimensions, its Poisson solver smooths
