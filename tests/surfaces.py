"""Free-energy datasets in a run's export format, computed from a formula. Periodic CVs are in degrees."""

import numpy as np

from raysample.analysis.results import Results
from raysample.formats.corner_grid import create_mesh_points
from raysample.space.grid import Axis, Grid
from raysample.statistics.estimate import Estimate
from raysample.storage.checkpoint import Checkpoint

PERIODICITY_CASES = [(False,), (True,), (False, False), (True, True), (True, False)]  # which CVs are periodic
_KT, _SUBDIVISION_COUNT = 2.5, 16


def create_surface(periodic):
    """Return the dataset, and the exact free energy as a function of an array of shape (point, CV)."""
    ranges = [(-180, 180) if is_periodic else (-1.5, 1.2) for is_periodic in periodic]
    grid = Grid(
        tuple(Axis("abc"[i], *ranges[i], (36, 32, 8)[i], is_periodic) for i, is_periodic in enumerate(periodic))
    )

    def compute_free_energy(points):
        x = np.where(periodic, np.radians(points), points)
        return 3 * np.sin(x[:, 0] + 0.4) + 2 * np.cos(x[:, 0] - x[:, -1] + 1) + np.sin(x[:, -1])

    offsets = create_mesh_points(
        [((np.arange(_SUBDIVISION_COUNT) + 0.5) / _SUBDIVISION_COUNT - 0.5) * axis.bin_width for axis in grid.axes]
    )
    centres = create_mesh_points([axis.centres for axis in grid.axes])
    weights = sum(np.exp(-compute_free_energy(centres + offset) / _KT) for offset in offsets)
    replicates = np.log(weights) + np.array([[0], [0.01], [-0.01]]) * np.cos(np.arange(grid.size))
    estimate = Estimate("free_energy", grid, _KT, np.full(2, 0.5), replicates, 1000 + np.arange(grid.size))
    status = {"stop": {"window": 10}, "state": "converged", "steps": 1, "doubts": []}
    dataset = Results(Checkpoint({"model": {"kind": "expression"}}, {}, status, estimate=estimate)).free_energy()
    for axis in grid.axes:
        dataset[axis.name].attrs |= {"units": "degrees"} if axis.is_periodic else {}
    return dataset, compute_free_energy


def compute_numerical_gradient(function, points):
    return np.stack(
        [(function(points + step) - function(points - step)) / 2e-5 for step in 1e-5 * np.eye(points.shape[1])], 1
    )


def create_rotor_config(names=("a", "b", "c", "d")):
    """Return a tensor ABF config in which only the first and the third CV are coupled."""
    periodic_range = {"min": 0, "max": "2*pi", "periodic": True}
    energy = "cos(2*a) + cos(b) + 2*cos(a - c) + sin(d)"
    return {
        "model": {"kind": "expression", "energy": energy, "coordinates": dict.fromkeys("abcd", periodic_range)},
        "dynamics": {"kind": "langevin", "temperature": 1},
        "cv": {name: {"expression": coordinate, "bins": 24} for name, coordinate in zip(names, "abcd", strict=True)},
        "method": {"kind": "tensor-abf"},
    }
