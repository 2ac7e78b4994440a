"""The state in which a run starts from the bias of an earlier run, or from the grids of Colvars."""

from pathlib import Path
from typing import Any

import numpy as np

from raysample.analysis.dataset_grid import create_corner_grid
from raysample.analysis.results import Results
from raysample.config.run_spec import RunSpec
from raysample.errors import InputError
from raysample.formats.colvars import get_path_prefix, read_colvars
from raysample.formats.corner_grid import require_same_grid
from raysample.methods.base import EquilibriumMethod
from raysample.methods.initial_bias import InitialBias
from raysample.service.server.equilibrium import EquilibriumRunState
from raysample.space.grid import Grid
from raysample.storage.runs import RunStore


def _load_run_bias(location: str, grid: Grid) -> InitialBias:
    checkpoint = RunStore(location).load_checkpoint()
    estimate = checkpoint.estimate
    if estimate is not None and estimate.tensor:
        corners = create_corner_grid(Results(checkpoint).free_energy([axis.name for axis in grid.axes]))
        require_same_grid(grid, corners.grid, location)
        return InitialBias(corners.counts, corners.gradients)
    if estimate is None or not estimate.grid.axes:
        raise InputError(f"{location} has no estimate on a CV grid")
    names, expected_names = ([axis.name for axis in cv_grid.axes] for cv_grid in (estimate.grid, grid))
    if names != expected_names:
        raise InputError(f"{location} has the CVs {', '.join(names)}, and this run has {', '.join(expected_names)}")
    require_same_grid(grid, estimate.grid, location)
    if estimate.temperature is None:
        entropy = estimate.log_weight[0]
        return InitialBias(np.where(np.isfinite(entropy), np.maximum(estimate.bin_counts, 1), 0), entropy=entropy)
    corners = create_corner_grid(Results(checkpoint).free_energy())
    if (surface_values := checkpoint.server_state["bias"].get("free_energy")) is not None:
        # Under extended ABF the bias is smoother than the free energy, which would overshoot as a bias.
        corners = corners._replace(spline_values=estimate.temperature * surface_values.astype(float))
    return InitialBias(corners.counts, corners.gradients)


def _load_colvars_bias(path: Path, grid: Grid) -> InitialBias:
    gradients, counts = read_colvars(path, grid)
    return InitialBias(counts, gradients)


def create_warm_start_state(run_spec: RunSpec, source: str, config_directory: Path) -> dict[str, Any]:
    """Return the server state for the first checkpoint. `source` is not read again afterwards."""
    path = config_directory / Path(source).expanduser()

    def load_initial_bias(grid: Grid) -> InitialBias:
        if "://" in source or path.is_dir():
            return _load_run_bias(source if "://" in source else str(path), grid)
        if get_path_prefix(path) == path and not Path(f"{path}.grad").exists():
            raise InputError(f"{path} is neither a run nor the prefix of a Colvars .grad file")
        return _load_colvars_bias(path, grid)

    if not isinstance(run_spec.method, EquilibriumMethod):
        raise InputError(f"run.start_from: the method {run_spec.config.method.kind!r} has no bias to start from")
    run_state = EquilibriumRunState.restore_state(run_spec, {}, [])
    try:
        run_state.bias = run_state.bias | run_spec.method.import_initial_bias(load_initial_bias)
    except InputError as error:
        raise InputError(f"run.start_from: {error}") from None
    return run_state.serialize_state()
