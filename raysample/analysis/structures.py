"""The basins of a free energy, and a representative recorded structure for each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from raysample.arrays import Array, Arrays
from raysample.errors import InputError
from raysample.formats.pdb import read_structures
from raysample.lanes import evaluate_values, variable
from raysample.methods.tensor.records import GROUP_COLUMN
from raysample.models.molecule import MoleculeSettings
from raysample.space.grid import Grid
from raysample.statistics.estimate import Estimate, compute_logs
from raysample.statistics.log_sums import compute_log_sum
from raysample.storage.checkpoint import Checkpoint

_MIN_BARRIER = 1.0  # kT. A basin with a lower barrier is merged into its neighbour.
_MAX_BASIN_COUNT = 20
_RAKING_ITERATIONS = 20
_ENERGY_COLUMNS = "free_energy", "error", "energy"


class WeightSurface(NamedTuple):
    grid: Grid
    log_weight: Array  # (replicate, bin)

    def sum_basin_weights(self, basins: Array, labels: Array) -> Array:
        """Return, by (replicate, label), ln of the total weight of the bins that have that label in `basins`."""
        return np.column_stack([compute_log_sum(self.log_weight[:, basins == label]) for label in labels])

    @property
    def free_energies(self) -> Array:
        return np.asarray(np.nan_to_num(np.nanmax(self.log_weight[0]) - self.log_weight[0], nan=np.inf))

    def locate_states(self, states: Arrays) -> Array:
        """Return the flat bin index of each state, or -1 if it is outside the grid."""
        variables = {variable(): states[axis.name] for axis in self.grid.axes}
        cell = self.grid.locate_bin(list(variables))
        flat_index, is_inside = evaluate_values([cell.flat_index, cell.is_inside], variables)
        return np.where(is_inside, flat_index, -1)


def label_basins(grid: Grid, free_energies: Array, window: float) -> Array:
    """Return the minimum bin of each bin's basin, or -1, by a watershed that merges basins with low barriers."""
    neighbours: list[list[int]] = [[] for _ in free_energies]
    in_window = free_energies <= window + _MIN_BARRIER
    for lower, upper in map(grid.get_neighbour_pairs, range(len(grid.axes))):
        for a, b in np.column_stack([lower, upper])[in_window[lower] & in_window[upper]].tolist():
            neighbours[a].append(b)
            neighbours[b].append(a)
    parents = np.full(len(free_energies), -1)

    def find_root(index: int) -> int:
        while parents[index] != index:
            index = parents[index]
        return index

    order = np.argsort(free_energies, kind="stable")[: in_window.sum()]
    for index in order:
        labelled = sorted((j for j in neighbours[index] if parents[j] >= 0), key=free_energies.__getitem__)
        roots = [find_root(j) for j in labelled] or [index]
        parents[index], min_root = roots[0], min(roots, key=free_energies.__getitem__)
        for j in roots:
            if free_energies[index] - free_energies[j] < _MIN_BARRIER:
                parents[j] = min_root
    parents[order] = [find_root(index) for index in order]
    return np.where(in_window & (free_energies[parents] <= window), parents, -1)


def _get_surfaces(estimate: Estimate) -> list[WeightSurface]:
    """Return the surface on the grid or, without a grid, the profile of each CV."""
    if estimate.grid.axes:
        return [WeightSurface(estimate.grid, estimate.log_weight)]
    return [WeightSurface(Grid((profile.axis,)), profile.log_weight) for profile in estimate.profiles]


def _rake_weights(weights: Array, labels: Array, surfaces: Sequence[WeightSurface], basins: Sequence[Array]) -> Array:
    """Rescale the weights of combinations of basins until their marginals match the far more precise profiles.

    `weights` has the shape (replicate, combination). Each replicate is scaled to the same replicate of the profiles.
    """
    marginals = []
    for surface, bin_labels, column in zip(surfaces, basins, labels.T, strict=True):
        unique_labels, inverse = np.unique(column, return_inverse=True)
        logs = surface.sum_basin_weights(bin_labels, unique_labels)[: len(weights)]
        marginals.append((np.eye(len(unique_labels))[inverse], np.exp(logs - logs.max(1, keepdims=True))))
    for membership, target_weights in marginals * _RAKING_ITERATIONS:
        weights = weights * (target_weights / (weights @ membership) @ membership.T)
    return weights


def _sum_replicates(estimate: Estimate, indices: Array, combinations: Array) -> Array:
    """Sum the weights of the states at `indices` by (replicate, combination): all groups, then without each group.

    Successive states of one walker are correlated, so they must be in one group. A record without `GROUP_COLUMN` is
    split into consecutive segments of time.
    """
    states, group_count = estimate.states, len(estimate.group_fractions)
    state_count = len(states["weight"])
    groups = states.get(GROUP_COLUMN, np.arange(state_count) * group_count // state_count)[indices]
    sums = np.zeros((group_count, combinations.max() + 1))
    np.add.at(sums, (groups.astype(int) % group_count, combinations), states["weight"][indices])
    return np.asarray(np.exp(compute_logs(np.vstack([sums.sum(0), sums.sum(0) - sums]))))


def select_basin_states(estimate: Estimate, window: float) -> Arrays:
    """Return the free energy and a recorded state of each basin that contains one, in ascending free energy.

    With several profiles, a basin is a combination of their basins, whose joint weight comes from the recorded states.
    """
    surfaces, states = _get_surfaces(estimate), estimate.states
    if not surfaces or not states or estimate.temperature is None:
        raise InputError("basins need a free energy along CVs of a continuous model, and a record of its states")
    basins = [label_basins(surface.grid, surface.free_energies, window) for surface in surfaces]
    bins = [surface.locate_states(states) for surface in surfaces]
    labels = np.column_stack([np.where(index < 0, -1, basin[index]) for basin, index in zip(basins, bins, strict=True)])
    free_energies = sum(surface.free_energies[index] for surface, index in zip(surfaces, bins, strict=True))
    # Select the state with the minimum energy among those within about kT of the basin's minimum.
    deltas = np.floor(free_energies - sum(s.free_energies[label] for s, label in zip(surfaces, labels.T, strict=True)))
    ranking = np.lexsort([states.get("model.energy", states["energy"]), deltas])
    ranking = ranking[(labels[ranking] >= 0).all(1)]
    if not len(ranking):
        raise InputError(f"no recorded state lies in a basin yet (stop.window={window:g}); sample for longer")
    combinations, first_indices, inverse = np.unique(labels[ranking], axis=0, return_index=True, return_inverse=True)
    if len(surfaces) == 1:
        logs = surfaces[0].sum_basin_weights(basins[0], combinations[:, 0])
    else:
        logs = np.log(
            _rake_weights(_sum_replicates(estimate, ranking, inverse.ravel()), combinations, surfaces, basins)
        )
    log_weight, errors = logs[0], estimate.compute_difference_error(logs - logs[:, [logs[0].argmax()]])
    errors[log_weight.argmax()] = 0.0  # the reference of the differences
    order = np.argsort(-log_weight)[: min(_MAX_BASIN_COUNT, (log_weight >= log_weight.max() - window).sum())]
    kT, selected = estimate.temperature, ranking[first_indices[order]]
    columns = {"free_energy": kT * (log_weight.max() - log_weight[order]), "error": kT * errors[order]}
    return columns | {name: column[selected] for name, column in states.items() if name not in ("weight", GROUP_COLUMN)}


def attach_pdb_models(basins: xr.Dataset, checkpoint: Checkpoint) -> xr.Dataset:
    """Return `basins` with a molecule's coordinates as one array, and the PDB text in the attribute "pdb".

    A single state, such as the minimum, is treated as one basin.
    """
    if checkpoint.config["model"]["kind"] != "molecule":
        raise InputError("only a molecule has structures; export basins or minimum")
    basins = basins if basins.dims else basins.expand_dims(basin=[1])
    path = MoleculeSettings.model_validate(checkpoint.config["model"]).structure[0]
    template, _ = read_structures(checkpoint.files[path], path)
    coordinates = list(basins.data_vars)[-3 * len(template.atom_lines) :]
    positions = basins[coordinates].to_dataarray().values.T.reshape(basins.sizes["basin"], -1, 3)
    table = basins.drop_vars(coordinates)
    lines = [line for row in range(len(positions)) for line in _format_remarks(table, row)]
    for number, points in enumerate(positions, 1):
        lines += [f"MODEL     {number:4d}", *template.format_model(points), "ENDMDL"]
    text = "\n".join([*lines, *template.bond_lines, "END", ""])
    return table.assign(positions=(("basin", "atom", "axis"), positions, {"units": "nm"})).assign_attrs(pdb=text)


def _format_remarks(table: xr.Dataset, row: int) -> Sequence[str]:
    return [
        f"REMARK   9 MODEL {row + 1}: {name} = {float(column[row]):.6g}" + " kJ/mol" * (name in _ENERGY_COLUMNS)
        for name, column in table.data_vars.items()
    ]
