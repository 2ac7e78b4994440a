"""Every export, as an xarray Dataset."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from raysample.analysis.regions import Region, integrate_region, interpolate_surface
from raysample.analysis.stored_tables import create_missing_error, interpolate_thermo, split_table
from raysample.analysis.structures import attach_pdb_models, select_basin_states
from raysample.analysis.tensor import TensorResults
from raysample.analysis.thermo import SHARP_LEVEL_VARIANCE, Thermo, round_temperatures
from raysample.arrays import Array, Arrays
from raysample.errors import InputError, format_suggestion
from raysample.limits import MAX_AXES, MAX_TEMPERATURES
from raysample.methods.tensor.records import GROUP_COLUMN
from raysample.models import MODELS
from raysample.space.grid import Grid
from raysample.statistics.estimate import Estimate
from raysample.statistics.log_sums import compute_log_sum
from raysample.storage.checkpoint import Checkpoint

CvNames = str | Sequence[str] | None
_MAX_EDGE_WEIGHT = 0.002  # the fraction of the probability in the open edge bins above which a warning is logged
log = logging.getLogger(__name__)


def _mark_energy_levels(estimate: Estimate) -> Grid:
    """Return the grid, with `is_discrete` set on the energy axis if all samples were at its bin centres."""
    axes = list(estimate.grid.axes)
    if estimate.energy_axis is not None and estimate.moments is not None:
        mean_squares = estimate.moments[0, np.isfinite(estimate.log_weight[0]), 1]
        axes[estimate.energy_axis] = replace(
            axes[estimate.energy_axis], is_discrete=bool((mean_squares < SHARP_LEVEL_VARIANCE).all())
        )
    return Grid(tuple(axes))


class Results:
    """The results in one checkpoint. No method builds the model, so no stored code is executed."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._window = float(checkpoint.status["stop"]["window"])
        self._units = MODELS[checkpoint.config["model"]["kind"]].units

    @property
    def _estimate(self) -> Estimate:
        if self._checkpoint.estimate is None:
            raise create_missing_error(self._checkpoint)
        return self._checkpoint.estimate

    @cached_property
    def _thermo(self) -> Thermo:
        return Thermo(self._estimate)

    @cached_property
    def _tensor(self) -> TensorResults:
        return TensorResults(self._estimate)

    def _select_cvs(self, names: Iterable[str]) -> Results:
        """Return the results of a tensor ABF run on a grid that includes the CVs `names`."""
        return Results(replace(self._checkpoint, estimate=self._tensor.create_grid_estimate(names)))

    def _to_dataset(self, columns: Mapping[str, Any], coordinates: Mapping[str, Any], **attributes: Any) -> xr.Dataset:
        status = self._checkpoint.status
        metadata = {"state": status["state"], "steps": status["steps"], "doubts": "; ".join(status["doubts"])}
        return xr.Dataset(columns, coordinates, metadata | attributes)

    def _to_grid_dataset(self, grid: Grid, columns: Arrays, units: str, **attributes: Any) -> xr.Dataset:
        names = [axis.name for axis in grid.axes]
        variables = {name: (names, values.reshape(grid.shape)) for name, values in columns.items()}
        dataset = self._to_dataset(variables, {axis.name: axis.centres for axis in grid.axes}, **attributes)
        for name in list(columns)[:2]:
            dataset[name].attrs["units"] = units
        for axis in (axis for axis in grid.axes if axis.units):
            dataset[axis.name].attrs["units"] = axis.units
        for axis in grid.axes:
            dataset[axis.name].attrs |= {"min": axis.low, "max": axis.high, "periodic": int(axis.is_periodic)}
        return dataset

    def _get_axis_indices(self, cv: CvNames) -> list[int]:
        names = [axis.name for axis in self._estimate.grid.axes]
        requested = [cv] if isinstance(cv, str) else list(dict.fromkeys(cv or names))
        profile_names = [profile.axis.name for profile in self._estimate.profiles]
        for name in requested:
            if name in profile_names:
                raise InputError(f"the CV {name!r} is not on the grid, so it can only be exported alone")
            if name not in names:
                raise InputError(f"unknown CV {name!r}. {format_suggestion(name, names + profile_names)}")
        if not requested:
            raise InputError("this run has no CV on its grid; export its observables, or name a CV with --cv")
        return [names.index(name) for name in requested]

    def _group_bins(self, values: Array, axes: list[int]) -> Array:
        """Reshape `values` from (..., bin) to (..., bin of the marginal over `axes`, bin of the other axes)."""
        grid, batch_shape = self._estimate.grid, values.shape[:-1]
        moved = np.moveaxis(
            values.reshape(*batch_shape, *grid.shape),
            [len(batch_shape) + dim for dim in axes],
            range(len(batch_shape), len(batch_shape) + len(axes)),
        )
        return moved.reshape(*batch_shape, int(np.prod([grid.shape[axis_index] for axis_index in axes])), -1)

    def _compute_marginal(self, log_weight: Array, axes: list[int]) -> tuple[Grid, Array, Array]:
        grid = Grid(tuple(self._estimate.grid.axes[axis_index] for axis_index in axes))
        return (
            grid,
            compute_log_sum(self._group_bins(log_weight, axes)),
            self._group_bins(self._estimate.bin_counts, axes).sum(-1),
        )

    def _get_thermal_attrs(self, kT: float) -> dict[str, float]:
        return {"temperature": float(f"{kT / self._units.boltzmann_constant:.15g}"), "kT": kT}

    def _compute_canonical_weights(self, temperature: float | None) -> tuple[float, Array]:
        estimate = self._estimate
        if estimate.temperature is not None:
            run_temperature = self._get_thermal_attrs(estimate.temperature)["temperature"]
            if temperature is not None and not np.isclose(temperature, run_temperature):
                raise InputError(
                    f"this run sampled the temperature {run_temperature:g}, and answers for no other; omit temperature"
                )
            return estimate.temperature, estimate.log_weight
        if temperature is None:
            raise InputError("an entropic run covers many temperatures; choose one with --temperature")
        log_weight = np.full(estimate.log_weight.shape, np.nan)
        log_weight[:, self._thermo.sampled_bins] = self._thermo.require_ensemble(temperature).log_weight
        return temperature, log_weight

    def get_main_result(self) -> xr.Dataset:
        """Return the Dataset that is stored as `result.zarr`."""
        if name := self._checkpoint.main_table_name:
            return self.thermo() if name == "thermo" else self.get_stored_table(name)
        if self._estimate.kind == "entropy":
            return self.entropy()
        return self.free_energy() if self._estimate.is_binned else self.observables()

    def get_stored_table(self, name: str) -> xr.Dataset:
        """Return the result table `name` as stored in the checkpoint."""
        if name not in self._checkpoint.result_tables:
            raise create_missing_error(self._checkpoint, name)
        return self._to_dataset(*split_table(name, self._checkpoint.result_tables[name]))

    def entropy(self, cv: CvNames = None) -> xr.Dataset:
        """ln of the number, or the volume, of the states in each bin. Naming CVs sums over the others."""
        estimate = self._estimate
        if estimate.kind != "entropy":
            raise InputError("only an entropic run has an entropy (method.kind = 'entropic'); export free-energy")
        axes = self._get_axis_indices(cv)
        grid, entropy, count = self._compute_marginal(estimate.log_weight, axes)
        columns = {
            "entropy": entropy[0],
            "error": estimate.compute_log_error(entropy, np.inf),
            "count": count.astype(np.int64),
        }
        if "diffusion" in estimate.means:
            terms = np.exp(self._group_bins(estimate.log_weight, axes) - entropy[..., None])
            means = np.nansum(terms * self._group_bins(estimate.means["diffusion"][..., 0], axes), -1)
            means[np.isnan(entropy)] = np.nan
            columns |= {"diffusion": means[0], "diffusion_error": estimate.compute_error(means)}
        return self._to_grid_dataset(grid, columns, "k_B", absolute=int(estimate.is_absolute))

    def free_energy(self, cv: CvNames = None, temperature: float | None = None) -> xr.Dataset:
        """-kT ln of each bin's probability, with minimum 0. Naming CVs sums over the others."""
        estimate, (kT, log_weight) = self._estimate, self._compute_canonical_weights(temperature)
        profile = next((p for p in estimate.profiles if cv in (p.axis.name, [p.axis.name], (p.axis.name,))), None)
        if estimate.tensor and not profile:
            names = [cv] if isinstance(cv, str) else cv or self._tensor.cv_names
            return self._select_cvs(names).free_energy(cv) if cv or len(names) <= MAX_AXES else self._concat_profiles()
        if profile:
            if not (estimate.tensor and profile.axis.name in self._tensor.cv_names):
                self._warn_if_truncated()
            grid, log_weight, count = Grid((profile.axis,)), profile.log_weight, profile.bin_counts
        else:
            grid, log_weight, count = self._compute_marginal(log_weight, self._get_axis_indices(cv))
        max_log_weight = np.max(log_weight[0], initial=-np.inf, where=np.isfinite(log_weight[0]))
        columns = {
            "free_energy": kT * (max_log_weight - log_weight[0]),
            "error": kT * estimate.compute_log_error(log_weight, self._window),
        }
        return self._to_grid_dataset(
            grid, columns | {"count": count.astype(np.int64)}, self._units.energy, **self._get_thermal_attrs(kT)
        )

    def _concat_profiles(self) -> xr.Dataset:
        profiles = {name: self.free_energy(name) for name in self._tensor.cv_names}
        rows = [
            profile.rename({name: "row"})
            .reset_index("row")
            .rename_vars(row="centre")
            .assign_coords(cv=("row", [name] * profile.sizes[name]))
            for name, profile in profiles.items()
        ]
        table = xr.concat(rows, "row").reset_coords()
        return table.assign(cv=table.cv.astype(object))[["cv", "centre", "free_energy", "error"]]

    def cvs(self, cv: CvNames = None) -> xr.Dataset:
        """The contribution of each CV and coupled pair to the fitted surface, or a coupling map over `cv`."""
        if not self._estimate.tensor:
            raise InputError("only a 'tensor-abf' run has a fit that separates the contributions of its CVs")
        if cv:
            grid, coupling = self._tensor.compute_coupling_map([cv] if isinstance(cv, str) else cv)
            return self._to_grid_dataset(grid, {"coupling": coupling}, self._units.energy)
        columns = {name: ("row", column) for name, column in self._tensor.compute_contributions().items()}
        return self._to_dataset(columns, {}, units=self._units.energy)

    def free_energy_at(self, points: ArrayLike, temperature: float | None = None) -> Array:
        """The interpolated surface at each row of `points`, on the scale of `free_energy`. NaN without data."""
        estimate, (kT, log_weight) = self._estimate, self._compute_canonical_weights(temperature)
        rows, cv_count = np.array(points, float), estimate.biased_profile_count or len(estimate.grid.axes)
        rows = rows[:, None] if rows.ndim == 1 and cv_count == 1 else rows
        if rows.ndim != 2 or rows.shape[1] != cv_count:
            raise InputError(f"points must have the shape (n, {cv_count}), not {rows.shape}")
        if estimate.tensor:
            return kT * self._tensor.evaluate_surface(rows)
        return kT * interpolate_surface(estimate.grid, np.nanmax(log_weight[0]) - log_weight[0], rows)

    def difference(
        self, region: Region, reference: Region | None = None, temperature: float | None = None
    ) -> xr.Dataset:
        """The free energy of `region` minus that of `reference` or its complement. A region is {CV: (low, high)}."""
        estimate, (kT, log_weight) = self._estimate, self._compute_canonical_weights(temperature)
        if estimate.tensor:
            return self._select_cvs([*region, *(reference or ())]).difference(region, reference)
        grid = _mark_energy_levels(estimate)

        def compute_difference(replicates: Array, lower_order: bool) -> Array:
            integrate = partial(integrate_region, grid, replicates, lower_order=lower_order)
            log_reference = integrate(region, complement=True) if reference is None else integrate(reference)
            return np.asarray(kT * (log_reference - integrate(region)))

        values = compute_difference(log_weight, False)
        if np.isnan(values[0]):
            raise InputError("one of the two regions holds no bin with data; check region and reference")
        interpolation_error = compute_difference(log_weight[:1], True)[0] - values[0]
        error = np.hypot(kT * estimate.compute_difference_error(values / kT), interpolation_error)
        return self._to_dataset(
            {"difference": values[0], "error": error}, {}, units=self._units.energy, **self._get_thermal_attrs(kT)
        )

    def thermo(self, temperature: ArrayLike | None = None) -> xr.Dataset:
        """Canonical averages with their errors. By default, across the temperatures that the run covers."""
        if anneal_table := self._checkpoint.result_tables.get("thermo"):
            return self._to_dataset(
                *split_table("thermo", interpolate_thermo(anneal_table, temperature)), units=self._units.energy
            )
        thermo = self._thermo
        if temperature is None:
            temperature = round_temperatures(thermo.find_valid_temperatures())[1:-1]
        temperatures = np.atleast_1d(np.array(temperature, float))
        if not 0 < len(temperatures) <= MAX_TEMPERATURES:
            raise InputError(
                f"thermo takes 1 to {MAX_TEMPERATURES:,} temperatures within the run's range, not {len(temperatures)}"
            )
        rows = [thermo.compute_averages(thermo.require_ensemble(float(t))) for t in temperatures]
        columns: dict[str, Any] = {}
        for name in rows[0]:
            values = np.stack([row[name] for row in rows], 1)
            columns |= {
                name: ("temperature", values[0]),
                f"{name}_error": ("temperature", self._estimate.compute_error(values)),
            }
        return self._to_dataset(columns, {"temperature": temperatures}, units=self._units.energy)

    def transition(self) -> xr.Dataset:
        """The transition temperature by two criteria; NaN where the run shows no such feature."""
        temperatures = {
            "double_tangent": self._thermo.find_double_tangent(),
            "heat_capacity_peak": self._thermo.find_heat_capacity_peak(),
        }
        missing = np.full(len(self._estimate.log_weight), np.nan)
        return self._create_labelled_table(
            {name: missing if t is None else t for name, t in temperatures.items()}, "criterion", "temperature"
        )

    def observables(self, temperature: float | None = None) -> xr.Dataset:
        """The mean of each observable, with the bias removed."""
        estimate, (kT, _) = self._estimate, self._compute_canonical_weights(temperature)
        if estimate.kind == "entropy":
            averages = self._thermo.compute_averages(self._thermo.require_ensemble(kT))
            means = {name: averages[name] for name in estimate.means if name != "diffusion"}
        else:
            means = estimate.averages
            self._warn_if_truncated()
        if not means:
            raise InputError("this run's config has no [observables]")
        dataset = self._create_labelled_table(means, "name", "mean")
        systematic_errors = [estimate.systematic_average_errors.get(name, 0.0) for name in means]
        return dataset.assign(error=np.hypot(dataset.error, np.array(systematic_errors)))

    def _create_labelled_table(self, values: Arrays, label: str, column: str) -> xr.Dataset:
        stacked = np.stack(list(values.values()), 1)
        columns = {column: (label, stacked[0]), "error": (label, self._estimate.compute_error(stacked))}
        return self._to_dataset(columns, {label: np.array(list(values), object)})

    def _warn_if_truncated(self) -> None:
        """Warn if the edge bins have significant weight: ABF averages are those of a system confined to the range."""
        estimate = self._estimate
        for axis_index, open_ends in enumerate(estimate.open_ends):
            if estimate.tensor:
                axis, marginal = estimate.profiles[axis_index].axis, estimate.profiles[axis_index].log_weight[0]
            else:
                axis, marginal = (
                    estimate.grid.axes[axis_index],
                    compute_log_sum(self._group_bins(estimate.log_weight[0], [axis_index])),
                )
            if np.nansum(np.exp(marginal[[0, -1]] - compute_log_sum(marginal))[list(open_ends)]) > _MAX_EDGE_WEIGHT:
                log.warning(
                    "these are averages within the range of %s, which cuts off likely states; widen its min and max",
                    axis.name,
                )

    def bias(self) -> xr.Dataset:
        """The latest bias potential at each bin's centre, in kT."""
        if self._estimate.tensor:
            raise InputError("the bias of 'tensor-abf' has no grid; export cvs, or call free_energy_at from Python")
        grid, _, _ = self._compute_marginal(self._estimate.log_weight, self._get_axis_indices(None))
        return self._to_grid_dataset(grid, {"bias": np.asarray(self._estimate.bias)}, "kT")

    def states(self) -> xr.Dataset:
        """A subsample of the visited states. Their weights remove the bias, and sum to 1."""
        if not self._estimate.states:
            raise InputError(
                "only 'abf', 'tensor-abf' and 'unbiased' runs of continuous models keep a record of states"
            )
        columns = {name: ("state", column) for name, column in self._estimate.states.items() if name != GROUP_COLUMN}
        return self._to_dataset(columns, {})

    def basins(self) -> xr.Dataset:
        """Each basin's free energy, and a recorded state near its minimum."""
        columns = select_basin_states(self._estimate, self._window)
        coordinates = {"basin": 1 + np.arange(len(columns["error"]))}
        return self._to_dataset(
            {n: ("basin", column) for n, column in columns.items()}, coordinates, units=self._units.energy
        )

    def structures(self) -> xr.Dataset:
        """A molecule's `basins`, or its annealed minimum. The attribute "pdb" holds them as the text of a PDB file."""
        return attach_pdb_models(
            self.get_stored_table("minimum") if self._checkpoint.main_table_name else self.basins(), self._checkpoint
        )

    def history(self) -> xr.Dataset:
        """The error and the convergence metrics at each assessment."""
        rows = self._checkpoint.history
        names = dict.fromkeys(["steps", "seconds", "error", *(name for row in rows for name in row)])
        return self._to_dataset({name: ("assessment", [row.get(name, np.nan) for row in rows]) for name in names}, {})
