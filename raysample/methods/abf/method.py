"""The adaptive biasing force (ABF): walkers sample the potential minus the running estimate of the free energy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.ndimage import binary_dilation

from raysample.arrays import Array, Arrays
from raysample.diagnostics.round_trips import compute_trip_thresholds
from raysample.errors import InputError
from raysample.lanes import Operand, RandomStreams, Value, exp, maximum, minimum, parameter, sum_terms, where
from raysample.methods.abf.cap import compute_required_bias
from raysample.methods.abf.jumps import JumpDetector
from raysample.methods.abf.mean_force_estimator import refine_log_weights
from raysample.methods.abf.surface import MAX_SLOPE, Extension, Surface
from raysample.methods.base import MethodSettings, SystemSpec
from raysample.methods.binned import COUNT, WEIGHT, Sample
from raysample.methods.extended_variables import ExtendedVariables, needs_extended_variables
from raysample.methods.initial_bias import InitialBias
from raysample.methods.thermal import ThermalMethod
from raysample.models.base import ContinuousModel
from raysample.models.mean_force import MeanForce
from raysample.space.expressions import Quantities
from raysample.space.grid import Grid, GridPosition
from raysample.space.settings import Positive
from raysample.statistics.estimate import Estimate, divide_sums
from raysample.statistics.samples import Replicates

_MAX_FORCE = 300.0  # kT per bin. Larger forces are singularities of a CV; clipping affects only the bias.
_EXTRAPOLATION_BINS, _EXTRAPOLATION_WEIGHT = 3.0, 0.02
_MAX_PRIOR_SAMPLES = 100  # samples per bin credited to the initial bias, so that new samples soon dominate
# A large bias update can leave a walker far from equilibrium. Its weight must stay finite until burn-in discards it.
_MAX_WEIGHT = 1e20
_MIN_SPRING_WIDTH = 0.5  # bins. A softer spring cannot pull a CV into the last bin of a repulsive wall.
_OSCILLATION_COSINE = 0.5  # the threshold cosine between an update and the negated previous update


class AbfSettings(MethodSettings):
    extended: bool | None = None
    cap: Positive | None = None
    full_samples: Positive = 10.0

    def build_method(self, system_spec: SystemSpec) -> Abf:
        mean_force = system_spec.require_continuous_model("abf").create_mean_force(system_spec.biased_variables)
        return (ExtendedAbf if needs_extended_variables(mean_force, self.extended) else Abf)(
            self, system_spec, mean_force
        )


class Abf(ThermalMethod):
    """Units are kT and bins. The bias is the entry "free_energy", defined at the bin corners, limited to the cap."""

    model: ContinuousModel
    description = "ABF with the direct mean force"
    uses_equilibration_walkers = True

    def __init__(self, settings: AbfSettings, system_spec: SystemSpec, mean_force: MeanForce) -> None:
        self.mean_force, self.uses_boundary_densities = mean_force, type(self) is Abf and mean_force.is_complete
        boundary_columns = [
            f"{side} face {axis_index}"
            for axis_index in range(len(system_spec.biased_variables))
            for side in ("lower", "upper")
        ]
        super().__init__(system_spec, "abf", boundary_columns if self.uses_boundary_densities else ())
        self._configured_cap, self._cap_margin = settings.cap, mean_force.max_safe_bias / self.temperature
        self.full_sample_count, self.surface = (
            settings.full_samples,
            Surface(self.grid, self._select_extension()),
        )
        are_coordinates = all(variable.coordinate_index is not None for variable in self.variables)
        self._jump_detector = JumpDetector(self.model, self.variables, self.temperature) if are_coordinates else None
        self.initial_chunk_steps = max(1024, 2 * self.grid.size)

    def _select_extension(self) -> Extension:
        """Select how the bias continues outside the grid.

        Where its slope ends, the force is discontinuous, which causes a time-step error in a molecule. An extended
        variable also leads its CV by a distance that grows with the slope, so the slope is unlimited where possible.
        With several axes, the distance outside the grid amplifies the noise of local slopes. That heats a molecule,
        and on two bounded axes it can exceed the wall and spring energies.
        """
        if any(variable.kinetics for variable in self.variables):
            return "unlimited" if len(self.variables) == 1 else "separable"
        has_one_bounded_axis = sum(not axis.is_periodic for axis in self.grid.axes) <= 1
        return "unlimited" if isinstance(self, ExtendedAbf) and has_one_bounded_axis else "limited"

    def locate_biased_cell(self, quantities: Quantities) -> GridPosition:
        return self.locate_cell(quantities)

    def compute_potential(self, quantities: Quantities) -> Value:
        surface_value = self.surface.evaluate_cell(self.locate_biased_cell(quantities))
        walls = [
            cv.compute_wall_energy(position)
            for cv, position in zip(self.variables, self.locate_cell(quantities).axis_positions, strict=True)
        ]
        return sum_terms(
            [
                quantities["energy"] * parameter(1 / self.temperature) - surface_value.centre,
                -surface_value.delta,
                *walls,
            ]
        )

    def compute_bin_weight(self, cell: GridPosition) -> Operand:
        return exp(-self.surface.evaluate_cell(cell).centre)

    def compute_sample(self, quantities: Quantities, cell: GridPosition, random: RandomStreams) -> Sample:
        surface_value = self.surface.evaluate_cell(cell)
        weight = exp(-surface_value.delta)
        forces = self.mean_force.record_forces(quantities, self.temperature)
        terms = self.weight_observables(quantities, weight)
        if self.uses_boundary_densities:
            # By integration by parts across the bin, the exact means of these terms are the densities at its two
            # boundaries. Their variance decreases as the bias slope approaches the force.
            for position, slope, force in zip(cell.axis_positions, surface_value.slopes, forces, strict=True):
                u = position.fraction
                terms.append(exp(u * slope - surface_value.delta) * (1.0 + (1.0 - u) * (force - slope)))
                terms.append(exp((u - 1.0) * slope - surface_value.delta) * (1.0 - u * (force - slope)))
        clipped_forces: list[Operand] = [
            where(f == f, maximum(minimum(f, _MAX_FORCE), -_MAX_FORCE), 0.0) for f in forces
        ]
        return Sample(weight, terms, cell, clipped_forces)

    def create_initial_bias(self) -> Arrays:
        zeros = np.zeros(self.grid.corner_grid.size, np.float32)
        return super().create_initial_bias() | {"free_energy": zeros, "last_change": zeros, "gain": np.ones(1)}

    def import_initial_bias(self, load_initial_bias: Callable[[Grid], InitialBias]) -> Arrays:
        initial_bias = load_initial_bias(self.grid)
        if initial_bias.gradients is None:
            raise InputError("'abf' requires a free energy as its initial bias, but that run has an entropy")
        forces = initial_bias.gradients * [axis.bin_width / self.temperature for axis in self.grid.axes]
        rows = np.column_stack([np.ones((self.grid.size, 2)), forces.clip(-_MAX_FORCE, _MAX_FORCE)])
        prior = {"earlier": (rows * np.minimum(initial_bias.counts, _MAX_PRIOR_SAMPLES)[:, None]).astype(np.float32)}
        return prior | self.fit_bias_entries(self.create_initial_bias() | prior, {}, {"pooled": np.zeros(rows.shape)})

    def _compute_cap(self, bias: Arrays) -> Array:
        """Return the upper limit of the bias at each bin corner."""
        if self._configured_cap or self._cap_margin == np.inf:
            return np.full(self.grid.corner_grid.size, self._configured_cap or np.inf)
        corner_values = bias["free_energy"].reshape(self.grid.corner_grid.shape)
        return self._cap_margin + compute_required_bias(self.variables, corner_values, self.temperature).ravel()

    def _is_below_cap(self, bias: Arrays) -> Array:
        return -self.compute_bias_per_bin(bias) < 0.99 * self.surface.compute_centre_values(self._compute_cap(bias))

    def _compute_capped_values(self, bias: Arrays) -> Array:
        return np.asarray(np.minimum(bias["free_energy"], self._compute_cap(bias)), float)

    def compute_bias_per_bin(self, bias: Arrays) -> Array:
        return -self.surface.compute_centre_values(self._compute_capped_values(bias))

    def estimate_visit_counts(self, pooled: Array, bias: Arrays) -> Array:
        """Raw counts are valid only if samples are uniform within a bin, which fails where the energy is steep."""
        return np.asarray(pooled[:, WEIGHT] / self.surface.compute_mean_weights(self._compute_capped_values(bias)))

    def build_tables(self, bias: Arrays) -> Arrays:
        return super().build_tables(bias) | self.surface.create_tables(self._compute_capped_values(bias))

    def fit_bias_entries(self, bias: Arrays, sums_since_refit: Arrays, time_weighted_sums: Arrays) -> Arrays:
        pooled = time_weighted_sums["pooled"] + bias.get("earlier", 0.0)
        counts, force_sums = pooled[:, COUNT], pooled[:, 2:]
        if not counts.any():
            return {}
        # An undersampled bin's force ramps in from that of the nearest fully sampled bin, which extends the bias by up
        # to `_EXTRAPOLATION_BINS` bins.
        divisors = np.maximum(counts, self.full_sample_count)[:, None]
        nearest, distance = self.grid.find_nearest_bins(counts >= self.full_sample_count)
        extrapolated = (force_sums / divisors)[nearest] * (distance <= _EXTRAPOLATION_BINS)[:, None]
        forces = np.clip((force_sums + (divisors - counts[:, None]) * extrapolated) / divisors, -MAX_SLOPE, MAX_SLOPE)
        fit_weights = np.minimum(counts / max(counts.sum() / (counts > 0).sum(), self.full_sample_count), 1.0)
        fit_weights = np.maximum(fit_weights, _EXTRAPOLATION_WEIGHT * (distance <= _EXTRAPOLATION_BINS))
        corner_values = self.surface.fit_forces(forces, fit_weights, bias["free_energy"].astype(float))
        # Where the energy changes sharply within a bin, the mean force depends on the bias, and the two can oscillate.
        # Reduce the gain while each update reverses the previous update (Kesten's rule).
        change, last_change = corner_values - bias["free_energy"], bias["last_change"]
        change -= change.mean()
        is_oscillating = change @ last_change < -_OSCILLATION_COSINE * np.linalg.norm(change) * np.linalg.norm(
            last_change
        )
        gain = np.minimum(bias["gain"] * (0.4 if is_oscillating else 1.2), 1.0)
        corner_values = bias["free_energy"] + gain * change
        corner_values -= self.surface.compute_centre_values(corner_values)[counts > 0].min()
        return {"free_energy": corner_values.astype(np.float32), "last_change": change.astype(np.float32), "gain": gain}

    def refit_bias(self, bias: Arrays, sums_since_refit: Arrays, time_weighted_sums: Arrays) -> Arrays:
        """Bins above the cap are rarely visited, so round trips exclude them."""
        entries = super().refit_bias(bias, sums_since_refit, time_weighted_sums)
        is_accessible = (time_weighted_sums["pooled"][:, COUNT] > 0) & self._is_below_cap(bias | entries)
        return entries | {
            "trip_marks": compute_trip_thresholds(
                self.grid, self.find_reached_bins(is_accessible, time_weighted_sums["pooled"])
            )
        }

    def find_reached_bins(self, is_accessible: Array, pooled: Array) -> Array:
        """Return a mask of the bins that the CVs occupy while the bias acts in the `is_accessible` bins."""
        return is_accessible

    def get_failure_reason(self, totals: Arrays) -> str:
        counts, force_sums = totals["pooled"][:, COUNT], totals["pooled"][:, 2:]
        if (abs(force_sums).max(1) > MAX_SLOPE * counts).any():
            return f"the free energy changes by more than {MAX_SLOPE:g} kT within some bins; use more bins"
        return "method.cap may be below a barrier" if self._configured_cap else ""

    def count_explored_bins(self, bias: Arrays, time_weighted_sums: Arrays) -> int:
        counts, force_sums = time_weighted_sums["pooled"][:, COUNT], time_weighted_sums["pooled"][:, 2:]
        is_flattened = (abs(force_sums).max(1) < MAX_SLOPE * counts) & self._is_below_cap(bias)
        return int(is_flattened.sum())

    def _has_energy_jump(self, totals: Arrays) -> bool:
        states = totals["list_states"][:, len(self.record_columns) :]
        return self._jump_detector is not None and self._jump_detector.has_jump(
            states, totals["pooled"][:, COUNT].sum()
        )

    def compute_estimate(self, replicates: Replicates) -> Estimate:
        log_weight = self.compute_wham_log_weights(replicates)
        if self.uses_boundary_densities and not self._has_energy_jump(replicates.totals[0]):
            counts, weights = self.get_column(replicates, "count")[0], self.get_column(replicates, "weight")
            boundary_densities = [
                [
                    divide_sums(self.get_column(replicates, f"{side} face {axis_index}"), weights)
                    for side in ("lower", "upper")
                ]
                for axis_index in range(len(self.grid.axes))
            ]
            log_weight = refine_log_weights(
                self.grid,
                counts,
                log_weight,
                boundary_densities,
                replicates.group_fractions,
                self.mean_force.is_resolved,
            )
        return self.create_estimate(replicates, log_weight)


class ExtendedAbf(Abf):
    """A spring couples each CV to an extended variable, on which the bias acts. Reweighting removes both exactly."""

    description = "extended-system ABF"

    def __init__(self, settings: AbfSettings, system_spec: SystemSpec, mean_force: MeanForce) -> None:
        super().__init__(settings, system_spec, mean_force)
        self.extended_variables = ExtendedVariables(self.model, self.variables, _MIN_SPRING_WIDTH)
        self.extra_coordinates = self.extended_variables.coordinates

    def initialize_extra_coordinates(self, positions: Array) -> list[Array]:
        return self.extended_variables.compute_initial_values(positions)

    def locate_biased_cell(self, quantities: Quantities) -> GridPosition:
        return self.grid.locate_bin(self.extended_variables.get_values(quantities))

    def estimate_visit_counts(self, pooled: Array, bias: Arrays) -> Array:
        """The springs smooth steep free energies, so raw counts are valid."""
        return pooled[:, COUNT]

    def find_reached_bins(self, is_accessible: Array, pooled: Array) -> Array:
        """Where the free energy is steep, a CV lags far behind its extended variable."""
        lags = (
            pooled[is_accessible, 2:] / pooled[is_accessible, :1] * np.square(self.extended_variables.coupling_widths)
        )
        bins = np.rint(np.argwhere(is_accessible.reshape(self.grid.shape)) - lags).astype(int)
        modes: Any = ["wrap" if axis.is_periodic else "clip" for axis in self.grid.axes]
        reached_counts = np.bincount(
            np.ravel_multi_index(tuple(bins.T), self.grid.shape, modes), minlength=self.grid.size
        )
        # Fill rounding gaps on periodic axes only. On other axes, the next bin may be beyond a CV's bounds.
        structure = np.ones([1 + 2 * axis.is_periodic for axis in self.grid.axes], bool)
        return np.asarray(
            is_accessible & binary_dilation(reached_counts.reshape(self.grid.shape) > 0, structure).ravel()
        )

    def compute_potential(self, quantities: Quantities) -> Value:
        return super().compute_potential(quantities) + self.extended_variables.compute_spring_energy(quantities)

    def compute_sample(self, quantities: Quantities, cell: GridPosition, random: RandomStreams) -> Sample:
        weight = self._compute_weight(quantities, cell, random)
        forces: list[Operand] = [*self.extended_variables.compute_forces(quantities)]
        return Sample(weight, self.weight_observables(quantities, weight), self.locate_biased_cell(quantities), forces)

    def _compute_weight(self, quantities: Quantities, cell: GridPosition, random: RandomStreams) -> Value:
        """Return an unbiased estimate of 1 / <exp(bias)>, averaged over unbiased extended variables at these CVs.

        Under a bias of constant slope, the displacements are normally distributed. The walker's displacements and two
        draws from that distribution are exchangeable importance samples of the mean. The walker's alone would give
        weights of infinite variance on a sharp barrier, and therefore underestimated errors.
        """
        cv_surface, widths = (
            self.surface.evaluate_cell(cell),
            [parameter(coupling_width) for coupling_width in self.extended_variables.coupling_widths],
        )
        means = [slope * width**2 for slope, width in zip(cv_surface.slopes, widths, strict=True)]

        def compute_log_ratio(extended_cell: GridPosition, displacements: Sequence[Value]) -> Value:
            extended_surface, springs = (
                self.surface.evaluate_cell(extended_cell),
                zip(cv_surface.slopes, displacements, means, strict=True),
            )
            return (
                (extended_surface.centre - cv_surface.centre)
                + extended_surface.delta
                - sum_terms(g * (s - 0.5 * mean) for g, s, mean in springs)
            )

        log_ratios = [
            compute_log_ratio(
                self.locate_biased_cell(quantities), self.extended_variables.compute_displacements(quantities)
            )
        ]
        for noise in zip(*(random.draw_normal_pair() for _ in means), strict=True):
            displacements = [mean + width * normal for mean, width, normal in zip(means, widths, noise, strict=True)]
            pairs = zip(self.variables, displacements, strict=True)
            extended_values = [
                cv.compute_value(quantities) + displacement * parameter(cv.axis.bin_width) for cv, displacement in pairs
            ]
            log_ratios.append(compute_log_ratio(self.grid.locate_bin(extended_values), displacements))
        return len(log_ratios) / maximum(sum_terms(map(exp, log_ratios)), 1 / _MAX_WEIGHT)
