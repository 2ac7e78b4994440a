"""The method `tensor-abf`: its kernel code, its tallies, and their reduction to a bias and a result."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.diagnostics.mixing import MixingCounter, compute_cv_features, create_window_state, reduce_window_moments
from raysample.diagnostics.round_trips import RoundTripCounter, compute_trip_thresholds, create_trip_state
from raysample.errors import InputError
from raysample.lanes import (
    Kind,
    Local,
    RandomStreams,
    Sums,
    Value,
    as_value,
    clip,
    each,
    exp,
    parameter,
    sum_terms,
    where,
)
from raysample.limits import MAX_JOINT_BINS, MAX_TENSOR_BINS
from raysample.methods.base import EquilibriumMethod, SecondaryError, SystemSpec
from raysample.methods.binned import COUNT, WEIGHT, check_range_sampled, compute_histogram_metrics
from raysample.methods.extended_variables import ExtendedVariables, needs_extended_variables
from raysample.methods.tensor.expanded_ensemble import EnsembleState, create_initial_states, draw_ensemble_state
from raysample.methods.tensor.lookup import MeshPoint, create_lookup_tables
from raysample.methods.tensor.records import GROUP_COLUMN, Recorder, RecordLayout
from raysample.methods.tensor.refit import BiasFitter
from raysample.methods.tensor.settings import TensorAbfSettings
from raysample.methods.thermal import check_rounding, count_rounding_errors, create_state_table
from raysample.models.base import ContinuousModel
from raysample.space.expressions import Quantities
from raysample.space.grid import AxisPosition, Grid
from raysample.statistics.estimate import Estimate, Profile, compute_logs
from raysample.statistics.samples import Replicates

_MAX_FORCE = 100.0  # kT per interval. Larger forces are singularities of a CV; clipping affects only the fit.
# In kT. Without a cap, walkers would sample ever higher energies on steep walls, and the fit would follow them.
_BASE_CAP, _CAP_PER_CV = 20.0, 15.0
_RECORDS_FOR_MANY_WALKERS, _SLOTS_FOR_MANY_WALKERS = 2**15, (2, 4)  # force slots and visit slots
_PAIR_TOLERANCE_FACTOR = 1.5  # the limit on the error of CV pairs, as a multiple of `stop.error`


class TensorAbf(EquilibriumMethod):
    """A group's rows are each CV's bins, the biased CVs first, then one for all samples and one for each observable."""

    model: ContinuousModel
    is_time_dependent = True
    initial_chunk_steps = 2048
    chunk_growth_fraction = 0.02
    max_new_bin_fraction = 0.1
    max_refit_delay_ratio = 6.0
    records_per_tally = 1536

    def __init__(self, settings: TensorAbfSettings, system_spec: SystemSpec) -> None:
        self.model, self.observables = system_spec.require_continuous_model("tensor-abf"), system_spec.observables
        self._variables, self._biased_cvs = (
            sorted(system_spec.variables, key=lambda variable: not variable.is_biased),
            system_spec.biased_variables,
        )
        if len(self._biased_cvs) < 2:
            raise InputError(f"cv: 'tensor-abf' takes two CVs or more, not {len(self._biased_cvs)}; use 'abf' for one")
        self._mean_force = self.model.create_mean_force(self._biased_cvs)
        is_extended = needs_extended_variables(self._mean_force, settings.extended)
        self.temperature, self._mesh = system_spec.require_temperature("tensor-abf"), settings.mesh
        self.target_error = system_spec.target_error / self.temperature
        self._axes = tuple(variable.axis for variable in self._biased_cvs)
        default_cap = min(_BASE_CAP + _CAP_PER_CV * len(self._axes), self._mean_force.max_safe_bias / self.temperature)
        self._fitter = BiasFitter(self._axes, settings.mesh, settings.max_rank, settings.cap or default_cap)
        if (
            max(axis.bin_count for axis in self._axes) > MAX_TENSOR_BINS
            or self._fitter.histograms.bin_count > MAX_JOINT_BINS
        ):
            raise InputError(
                f"cv: 'tensor-abf' takes at most {MAX_TENSOR_BINS:,} bins along a CV and {MAX_JOINT_BINS:,} in all "
                f"pairs of CVs together, which here have {self._fitter.histograms.bin_count:,}; use fewer bins"
            )
        self._extended_variables = ExtendedVariables(self.model, self._biased_cvs) if is_extended else None
        self.extra_coordinates = self._extended_variables.coordinates if self._extended_variables else {}
        self._first_rows = np.cumsum([0, *(variable.axis.bin_count for variable in self._variables)])
        self._total_row = int(self._first_rows[-1])
        self.row_count, self.columns = self._total_row + 1 + len(self.observables), ["count", "sum of an observable"]
        self.record_columns = ["weight", "energy", *(variable.axis.name for variable in self._variables)]
        self._record_layout = RecordLayout(len(self.record_columns), len(self._axes))
        self.mixing_observables = [name for axis in self._axes for name in [axis.name] * 2]
        self.mixing_observables += [*self.observables, "energy", "the strength of the bias"]
        force_label = "an extended system" if is_extended else "the direct mean force"
        self.description = f"tensor ABF over {len(self._axes)} CVs with {force_label}, up to rank {settings.max_rank}"
        self._last_potential: tuple[Quantities, Value] | None = None

    def adapt_to_many_walkers(self) -> Self:
        """Keep the forces and visits per tally, but take few from each walker, so that they are nearly independent."""
        adapted = copy.copy(self)
        adapted._record_layout = RecordLayout(len(self.record_columns), len(self._axes), *_SLOTS_FOR_MANY_WALKERS)
        adapted.records_per_tally = _RECORDS_FOR_MANY_WALKERS
        return adapted

    # Kernel code

    def _locate_bins(self, quantities: Quantities) -> list[AxisPosition]:
        return [variable.axis.locate_bin(variable.compute_value(quantities)) for variable in self._biased_cvs]

    def _compute_mesh_positions(self, quantities: Quantities) -> list[Value]:
        """Return the mesh positions of the biased coordinates: the extended variables if any, otherwise the CVs."""
        locations = self._locate_bins(quantities)
        if self._extended_variables:
            locations = [
                axis.locate_bin(value)
                for axis, value in zip(self._axes, self._extended_variables.get_values(quantities), strict=True)
            ]
        pairs = zip(self._axes, locations, strict=True)
        return [
            (location.bin_index + location.fraction) * parameter(self._mesh / axis.bin_count)
            for axis, location in pairs
        ]

    def _compute_forces(self, quantities: Quantities) -> list[Value]:
        """Return the force along each biased CV, in kT per mesh interval."""
        forces = (
            self._extended_variables.compute_forces(quantities)
            if self._extended_variables
            else self._mean_force.record_forces(quantities, self.temperature)
        )
        scaled = (
            force * parameter(axis.bin_count / self._mesh) for axis, force in zip(self._axes, forces, strict=True)
        )
        return [where(force == force, clip(force, -_MAX_FORCE, _MAX_FORCE), 0.0) for force in scaled]

    def _compute_reduced_energy(self, quantities: Quantities) -> Value:
        return quantities["energy"] * parameter(1 / self.temperature)  # type: ignore[no-any-return]

    def compute_potential(self, quantities: Quantities) -> Value:
        # Cache the potential: identical arithmetic is merged, but a loop that is traced twice runs twice.
        if self._last_potential is None or self._last_potential[0] is not quantities:
            bias = MeshPoint(self._compute_mesh_positions(quantities), self._mesh).evaluate_bias(
                *EnsembleState.load_current()
            )
            walls = sum_terms(
                cv.compute_wall_energy(location)
                for cv, location in zip(self._biased_cvs, self._locate_bins(quantities), strict=True)
            )
            springs = self._extended_variables.compute_spring_energy(quantities) if self._extended_variables else 0.0
            self._last_potential = quantities, self._compute_reduced_energy(quantities) - bias + walls + springs
        return self._last_potential[1]

    def tally_sweeps(self, sweeps: Iterator[Quantities], group: Value, random: RandomStreams) -> None:
        trips, mixing = RoundTripCounter(Grid(self._axes)), MixingCounter(len(self.mixing_observables))
        recorder = Recorder(self._record_layout, group)
        for quantities in sweeps:
            locations, positions, forces = (
                self._locate_bins(quantities),
                self._compute_mesh_positions(quantities),
                self._compute_forces(quantities),
            )
            point = MeshPoint(positions, self._mesh)
            gibbs_sample = draw_ensemble_state(point, len(locations), random)
            is_inside = sum_terms(where(location.is_inside, 0, 1) for location in locations) == 0
            weight = where(is_inside, exp(gibbs_sample.log_weight), 0.0)
            observed = [where(is_inside, observable(quantities), 0.0) for observable in self.observables.values()]
            values = [variable.compute_value(quantities) for variable in self._variables]
            self._add_to_group(group, is_inside, weight, values, observed)
            self._add_forces(group >= 0, point, positions, forces, gibbs_sample.single_cv_probabilities)
            Sums("outside", 1).add_terms(0, [where(is_inside | (group < 0), 0.0, 1.0)])
            recorder.record_state([weight, quantities["energy"], *values])
            strength = EnsembleState.load_current().strength
            recorder.record_forces([gibbs_sample.log_weight, strength, *positions, *forces])
            recorder.record_visit([location.bin_index for location in locations], weight, random)
            trips.record_sample(locations)
            residual_energy = self._compute_reduced_energy(quantities) - gibbs_sample.surface_value
            mixing.record_sample([*compute_cv_features(self._axes, locations), *observed, residual_energy, strength])
        trips.flush_sums(group >= 0)
        mixing.flush_sums(group >= 0)

    def _add_to_group(
        self, group: Value, is_inside: Value, weight: Value, values: list[Value], observed: list[Value]
    ) -> None:
        locations = [variable.axis.locate_bin(value) for variable, value in zip(self._variables, values, strict=True)]
        pairs = zip(self._first_rows.tolist(), locations, strict=False)
        entries = [
            (where(location.is_inside, parameter(first_row, Kind.INT) + location.bin_index, -1), weight)
            for first_row, location in pairs
        ]
        for offset, value in enumerate([as_value(1.0), *observed]):
            entries.append((parameter(self._total_row + offset, Kind.INT), weight * value))
        rows, sums = Local(len(entries), Kind.INT), Local(len(entries))
        for entry, (row, value) in enumerate(entries):
            rows[entry], sums[entry] = row, value
        group_offset = 1 + group * parameter(self.row_count, Kind.INT)
        for index in each(len(entries)):
            Sums("grouped", 2).add_terms(
                where(is_inside & (group >= 0) & (rows[index] >= 0), group_offset + rows[index], 0), [1.0, sums[index]]
            )

    def _add_forces(
        self, is_counted: Value, point: MeshPoint, positions: list[Value], forces: list[Value], probabilities: Local
    ) -> None:
        """Tally each CV's intervals: the sample count, and the weight and force under that CV's single-CV bias."""
        is_on_mesh, force_array = Local(len(forces), Kind.BOOL), Local(len(forces))
        for cv, (position, force) in enumerate(zip(positions, forces, strict=True)):
            is_on_mesh[cv], force_array[cv] = is_counted & (position >= 0) & (position <= parameter(self._mesh)), force
        for index in each(len(forces)):
            row = where(is_on_mesh[index], 1 + point.get_row_index(index, index), 0)
            Sums("pooled", 3).add_terms(row, [1.0, probabilities[index], probabilities[index] * force_array[index]])

    # Actor code

    def create_walker_state(self, walker_count: int) -> Arrays:
        counters = {"trip_state": create_trip_state(Grid(self._axes), walker_count)}
        return (
            counters
            | {"memory": create_window_state(len(self.mixing_observables), walker_count)}
            | create_initial_states(walker_count)
        )

    def initialize_extra_coordinates(self, positions: Array) -> list[Array]:
        return self._extended_variables.compute_initial_values(positions) if self._extended_variables else []

    def build_tables(self, bias: Arrays) -> Arrays:
        return create_lookup_tables(bias) | {name: bias[name] for name in ("ladder", "pinned", "trip_marks")}

    def get_sum_row_counts(self) -> dict[str, int]:
        cv_count = len(self._axes)
        return {
            "pooled": 1 + cv_count * self._mesh,
            "outside": 1,
            "trips": cv_count,
            "memory_moments": len(self.mixing_observables),
        }

    def reduce_sums(self, sums: Arrays, bias: Arrays) -> Arrays:
        totals = {name: sums[name][:, 0].copy() for name in ("outside", "trips")}
        return totals | {"pooled": sums["pooled"][1:].copy(), "memory": reduce_window_moments(sums["memory_moments"])}

    def reduce_records(self, records: Array) -> Arrays:
        states, forces, visits = self._record_layout.split_records(records)
        samples = {"fresh_forces": forces, "fresh_visits": self._fitter.histograms.encode_visits(**visits)}
        return {"list_grouped_states": states} | count_rounding_errors(states, self.temperature) | samples

    # Server code

    def create_initial_bias(self) -> Arrays:
        return self._fitter.create_initial_bias() | self._create_trip_entries(
            np.zeros(len(self._axes) * self._mesh, bool)
        )

    def refit_bias(self, bias: Arrays, sums_since_refit: Arrays, time_weighted_sums: Arrays) -> Arrays:
        return self._fitter.refit_bias(bias, sums_since_refit, time_weighted_sums) | self._create_trip_entries(
            time_weighted_sums["pooled"][:, COUNT] > 0
        )

    def _create_trip_entries(self, is_visited: Array) -> Arrays:
        thresholds = [
            compute_trip_thresholds(
                Grid((axis,)), mask[((np.arange(axis.bin_count) + 0.5) * self._mesh / axis.bin_count).astype(int)]
            )
            for axis, mask in zip(self._axes, is_visited.reshape(-1, self._mesh), strict=True)
        ]
        return {"trip_marks": np.concatenate(thresholds)}

    def count_explored_bins(self, bias: Arrays, time_weighted_sums: Arrays) -> int:
        return self._fitter.compute_fit_progress(bias)

    def check_totals(self, totals: Arrays) -> None:
        sample_counts = totals["pooled"][:, COUNT].reshape(-1, self._mesh).sum(1)
        check_range_sampled(
            [axis for axis, count in zip(self._axes, sample_counts, strict=True) if not count], totals["outside"][0]
        )
        check_rounding(totals, sample_counts.max())

    def compute_metrics(self, totals: Arrays) -> dict[str, float]:
        by_cv = [compute_histogram_metrics(counts) for counts in totals["pooled"][:, COUNT].reshape(-1, self._mesh)]
        return {name: min(metrics[name] for metrics in by_cv) for name in ("coverage", "flatness")}

    def compute_bias_metrics(self, bias: Arrays) -> dict[str, float]:
        return self._fitter.compute_metrics(bias)

    def compute_secondary_errors(self, estimate: Estimate, window: float) -> list[SecondaryError]:
        error = self._fitter.histograms.compute_rms_error(estimate, window) * self.temperature
        return [SecondaryError("pairs", error, _PAIR_TOLERANCE_FACTOR)]

    def compute_estimate(self, replicates: Replicates) -> Estimate:
        sums, profiles = replicates.sums, []
        for variable, first_row in zip(self._variables, self._first_rows, strict=False):
            cv_sums = sums[:, first_row : first_row + variable.axis.bin_count]
            profiles.append(Profile(variable.axis, compute_logs(cv_sums[..., WEIGHT]), cv_sums[0, :, COUNT]))
        weights, *weighted_sums = sums[:, self._total_row :, WEIGHT].T
        return Estimate(
            "free_energy",
            Grid(()),
            self.temperature,
            replicates.group_fractions,
            np.zeros((len(sums), 1)),
            sums[0, self._total_row, :1],
            averages={name: values / weights for name, values in zip(self.observables, weighted_sums, strict=True)},
            profiles=profiles,
            states=self._collect_states(replicates.totals[0]),
            open_ends=[variable.has_open_ends for variable in self._biased_cvs],
            biased_profile_count=len(self._axes),
        )

    def _collect_states(self, totals: Arrays) -> Arrays:
        if "list_grouped_states" not in totals:  # a resumed run whose record has no groups yet
            return create_state_table(totals["list_states"], self._variables, self.model.labels)
        return create_state_table(totals["list_grouped_states"], self._variables, [GROUP_COLUMN, *self.model.labels])

    def attach_bias(self, estimate: Estimate, bias: Arrays) -> Estimate:
        coupling_widths = np.divide(
            self._extended_variables.coupling_widths if self._extended_variables else 0.0,
            [axis.bin_count / self._mesh for axis in self._axes],
        )
        return replace(estimate, tensor=self._fitter.get_result_arrays(bias) | {"slack": coupling_widths})
