"""Entropic sampling (Munakata and Oyama, Phys. Rev. E 54, 4394 (1996)): sample exp(-A), and fit A to the entropy S."""

import copy
from collections.abc import Callable, Iterator
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from raysample.arrays import Array, Arrays, flatten_other_axes
from raysample.errors import InputError
from raysample.lanes import Operand, RandomStreams, Table, Value, clip, exp, gradient, parameter, sum_terms, where
from raysample.methods.base import MethodSettings, SystemSpec
from raysample.methods.binned import COUNT, WEIGHT, BinnedMethod, Sample, compute_occupancy_penalty
from raysample.methods.entropic import range_ends
from raysample.methods.entropic.edges import (
    compute_histogram_slopes,
    create_slope_edges,
    create_transition_edges,
    extrapolate_entropy,
)
from raysample.methods.entropic.spectrum_ends import compute_log_oversampling, describe_unconfirmed_end
from raysample.methods.initial_bias import InitialBias
from raysample.models.base import ContinuousModel, DiscreteModel
from raysample.models.lattice.model import Lattice
from raysample.space.expressions import COORDINATES_KEY, Quantities
from raysample.space.grid import Grid, GridPosition
from raysample.space.settings import Number
from raysample.statistics.estimate import Estimate, divide_sums
from raysample.statistics.log_sums import compute_log_sum
from raysample.statistics.poisson import fit_surface
from raysample.statistics.samples import Replicates

_WALL_POTENTIAL = 100.0  # exceeds every weight on the grid, so that no walker leaves the grid
_MAX_SLOPE = 60.0  # per bin; exp of half this value must fit single precision on three axes
_MIN_PROBE_COUNT = 1000
_SPARSE_TALLY_INTERVAL = 16  # sweeps
# The wall slope outside the grid cycles from 2**-6 to 2**6 per bin, which anneals walkers toward the grid.
_WALL_SLOPE_COUNT = 13


class EntropicSettings(MethodSettings):
    is_canonical: ClassVar[bool] = False
    rule: Literal["ratios", "histogram", "diffusion"] = "ratios"
    rate: Annotated[Number, Field(gt=0, le=1)] = 1.0

    def build_method(self, system_spec: SystemSpec) -> Entropic:
        return Entropic(self, system_spec)


class Entropic(BinnedMethod):
    """A is linear within each bin. Bias entries: "weights", A at the centres; "entropy", the running estimate of S."""

    chunk_growth_fraction = 0.05
    uses_equilibration_walkers = True

    def __init__(self, settings: EntropicSettings, system_spec: SystemSpec) -> None:
        if unbiased_names := [variable.axis.name for variable in system_spec.variables if not variable.is_biased]:
            raise InputError(
                f"cv.{unbiased_names[0]}.biased: 'entropic' biases every CV; average it as an observable instead"
            )
        model, variables = system_spec.model, system_spec.variables
        self.rule, self.rate, self.temperature = settings.rule, settings.rate, 1.0
        self.energy_axis = next((index for index, variable in enumerate(variables) if variable.is_energy), None)
        self.step_variable = None if self.energy_axis is None else variables[self.energy_axis]
        self.has_moments = self.step_variable is not None and not self.step_variable.axis.is_discrete
        self.averaged_names = [*system_spec.observables, *["diffusion"] * isinstance(model, ContinuousModel)]
        is_energy_only = len(variables) == 1 and self.energy_axis == 0
        max_offset = (
            model.max_level_jump if isinstance(model, DiscreteModel) and is_energy_only and not self.has_moments else 0
        )
        self.level_offsets = [offset for offset in range(-(max_offset or 0), (max_offset or 0) + 1) if offset]
        if self.rule == "diffusion" and not (is_energy_only and isinstance(model, ContinuousModel)):
            raise InputError("method.rule: 'diffusion' needs a continuous model, and the energy as its only CV")
        columns = [f"mean of {name}" for name in self.averaged_names] + [
            f"jump {offset}" for offset in self.level_offsets
        ]
        if self.has_moments:
            columns += [f"slope of {name}" for name in self.averaged_names] + [f"moment {power}" for power in (1, 2, 3)]
        self.uses_range_probes = self.has_moments and isinstance(model, ContinuousModel)
        super().__init__(system_spec, columns + ["probes past the range"] * self.uses_range_probes)
        self.continuous_axes = [index for index, axis in enumerate(self.grid.axes) if not axis.is_discrete]
        self._range_end_rows = range_ends.count_accumulator_rows(model, variables)
        self._range_end_counter: range_ends.RangeEndCounter | None = None  # set only in `tally_sweeps`
        self.initial_chunk_steps = max(8 * getattr(model, "site_count", 0), 2048, self.grid.size // 2)
        self.description = "entropic sampling, with the entropy from " + (
            "transition counts" if self.level_offsets else "visits"
        )

    def adapt_to_many_walkers(self) -> Self:
        """With many walkers, counting transitions costs more than a sweep, and the error depends more on the moves."""
        adapted = copy.copy(self)
        adapted.tally_interval = _SPARSE_TALLY_INTERVAL if self.level_offsets else 1
        return adapted

    def _evaluate_bias(self, cell: GridPosition) -> tuple[Value, Value]:
        """Return A at the centre of the bin, and the difference between A at `cell` and that value."""
        centre, *slopes = Table("weights", 1 + len(self.continuous_axes)).read_row(cell.flat_index)
        deltas = [
            slope * (cell.axis_positions[axis_index].fraction - 0.5)
            for axis_index, slope in zip(self.continuous_axes, slopes, strict=True)
        ]
        return centre, sum_terms(deltas)

    def compute_potential(self, quantities: Quantities) -> Value:
        cell = self.locate_cell(quantities)
        if self._range_end_counter:
            self._range_end_counter.record_proposal(cell)
        wall, wall_slope = Table("outside", 2).read_row(0)
        return where(
            cell.is_inside,
            sum_terms(self._evaluate_bias(cell)),
            wall + wall_slope * sum_terms(position.outside_distance for position in cell.axis_positions),
        )

    def tally_sweeps(self, sweeps: Iterator[Quantities], group: Value, random: RandomStreams) -> None:
        self._range_end_counter = range_ends.RangeEndCounter(len(self.variables)) if self._range_end_rows else None
        super().tally_sweeps(sweeps, group, random)
        if self._range_end_counter:
            self._range_end_counter.flush_sums(group >= 0)
        self._range_end_counter = None

    def get_sum_row_counts(self) -> dict[str, int]:
        return super().get_sum_row_counts() | {range_ends.ACCUMULATOR_KEY: self._range_end_rows}

    def compute_sample(self, quantities: Quantities, cell: GridPosition, random: RandomStreams) -> Sample:
        if self._range_end_counter:
            self._range_end_counter.record_sweep()
        weight = exp(self._evaluate_bias(cell)[1])
        values = [observable(quantities) for observable in self.observables.values()]
        slopes = gradient(quantities["energy"], quantities[COORDINATES_KEY]) if COORDINATES_KEY in quantities else []
        values += [sum_terms(component**2 for component in slopes)] if slopes else []
        transition_counts = (
            self.model.count_transitions(random) if self.level_offsets and isinstance(self.model, DiscreteModel) else {}
        )
        pooled: list[Operand] = [transition_counts[level_offset] for level_offset in self.level_offsets]
        terms = [weight * value for value in values] + pooled
        if self.energy_axis is not None and self.has_moments:
            offset = cell.axis_positions[self.energy_axis].fraction - 0.5
            terms += [weight * value * offset for value in values] + [weight * offset**power for power in (1, 2, 3)]
        terms += [self._probe_range_end(quantities, slopes, values[-1])] if self.uses_range_probes else []
        return Sample(weight, terms, cell, [weight * values[-1]] if self.rule == "diffusion" else pooled)

    def _probe_range_end(self, quantities: Quantities, slopes: list[Value], squared_gradient: Value) -> Value:
        """Return 1 if a gradient step passes the nearer end of the energy range, so that states exist beyond it."""
        assert isinstance(self.model, ContinuousModel) and self.step_variable is not None
        low, high = parameter(self.step_variable.axis.low), parameter(self.step_variable.axis.high)
        end = where(2.0 * quantities["energy"] < low + high, low, high)
        step_size = 2.0 * (end - quantities["energy"]) / squared_gradient
        probe_point = [
            clip(x + step_size * component, parameter(coordinate.low), parameter(coordinate.high))
            if coordinate.boundary == "walls"
            else x + step_size * component
            for x, component, coordinate in zip(
                quantities[COORDINATES_KEY], slopes, self.model.coordinates, strict=True
            )
        ]
        energy, margin = (
            self.model.compute_quantities(probe_point)["energy"],
            parameter(1e-3 * self.step_variable.axis.bin_width),
        )
        return where(where(end > low, energy > high + margin, energy < low - margin), 1.0, 0.0)

    def _find_open_ends(self, replicates: Replicates) -> list[tuple[bool, bool]]:
        open_ends = [variable.has_open_ends for variable in self.variables]
        if self.uses_range_probes and self.energy_axis is not None:
            outside_counts, counts = (
                np.moveaxis(self.get_column(replicates, name)[0].reshape(self.grid.shape), self.energy_axis, 0)
                for name in ("probes past the range", "count")
            )
            is_low_open, is_high_open = (
                bool(outside_counts[end].any() or counts[end].sum() < _MIN_PROBE_COUNT) for end in (0, -1)
            )
            open_ends[self.energy_axis] = is_low_open, is_high_open
        visited_count = int(np.count_nonzero(self.get_column(replicates, "count")[0]))
        return range_ends.close_unreached_ends(open_ends, replicates.totals[0], visited_count)

    def create_initial_bias(self) -> Arrays:
        zeros = np.zeros(self.grid.size)
        return super().create_initial_bias() | {
            "weights": zeros,
            "entropy": zeros,
            "visited": zeros > 0,
            "pull": np.zeros(1),
        }

    def import_initial_bias(self, load_initial_bias: Callable[[Grid], InitialBias]) -> Arrays:
        initial_bias = load_initial_bias(self.grid)
        if initial_bias.entropy is None:
            raise InputError("'entropic' starts from the entropy of an entropic run, but this is a free energy")
        entropy = self.grid.fill_missing_bins(initial_bias.entropy, initial_bias.counts > 0)
        return {"weights": entropy, "entropy": entropy, "earlier": entropy, "visited": initial_bias.counts > 0}

    def compute_bias_per_bin(self, bias: Arrays) -> Array:
        # Round to single precision, as the kernel's table does.
        return np.asarray(bias["weights"] - bias["weights"].max(), np.float32).astype(float)

    def _compute_bin_slopes(self, entropy: Array, is_visited: Array, axis_index: int) -> Array:
        """Return the minmod of the two one-sided differences of `entropy`, or the only difference that exists."""
        lower, upper = self.grid.get_neighbour_pairs(axis_index)
        delta = np.where(is_visited[lower] & is_visited[upper], entropy[upper] - entropy[lower], np.nan)
        forward, backward = np.full((2, self.grid.size), np.nan)
        forward[lower], backward[upper] = delta, delta
        slopes = np.where(
            forward * backward < 0, 0.0, np.fmin(abs(forward), abs(backward)) * np.sign(np.fmax(forward, backward))
        )
        max_slope = _MAX_SLOPE / len(self.continuous_axes)
        return np.asarray(np.clip(np.nan_to_num(slopes), -max_slope, max_slope))

    def build_tables(self, bias: Arrays) -> Arrays:
        centres = self.compute_bias_per_bin(bias)
        slopes = [self._compute_bin_slopes(bias["entropy"], bias["visited"], index) for index in self.continuous_axes]
        outside = np.array([[_WALL_POTENTIAL, 2.0 ** (bias["pull"][0] % _WALL_SLOPE_COUNT - _WALL_SLOPE_COUNT // 2)]])
        return super().build_tables(bias) | {"weights": np.column_stack([centres, *slopes]), "outside": outside}

    def reduce_sums(self, sums: Arrays, bias: Arrays) -> Arrays:
        accumulator = super().reduce_sums(sums, bias)
        if self._range_end_rows:
            accumulator[range_ends.ACCUMULATOR_KEY] = sums[range_ends.ACCUMULATOR_KEY][:, 0].copy()
        if not self.level_offsets:
            counts, weights = accumulator["pooled"][:, COUNT], accumulator["pooled"][:, WEIGHT]
            accumulator["slopes"] = compute_histogram_slopes(
                self.grid, counts, weights, self.compute_bias_per_bin(bias)
            )
        return accumulator

    def fit_bias_entries(self, bias: Arrays, sums_since_refit: Arrays, time_weighted_sums: Arrays) -> Arrays:
        pooled = time_weighted_sums["pooled"]
        is_visited = pooled[:, COUNT] > 0
        if self.level_offsets:
            edges = create_transition_edges(pooled[None, :, COUNT], pooled[None, :, 2:], self.level_offsets)
        else:
            edges = create_slope_edges(self.grid, time_weighted_sums["slopes"])
        entropy = fit_surface(edges, bias["entropy"][None], self.grid.shape, rough=True)[0]
        prior = bias.get("earlier", 0.0)  # outside the visited bins, the initial bias keeps its shape
        correction = self.grid.fill_missing_bins(entropy - prior, is_visited)
        entropy = prior + correction
        # ln of each bin's visits under equal weights. It differs from the entropy where the states are off-centre.
        log_visits = entropy + np.log(
            np.where(is_visited, pooled[:, COUNT] / np.maximum(pooled[:, WEIGHT], 1e-300), 1.0)
        )
        weights = (
            log_visits + compute_occupancy_penalty(pooled[:, COUNT])
            if self.rule == "ratios"
            else self._apply_histogram_update(bias, sums_since_refit, pooled)
        )
        weights = prior + self.grid.fill_missing_bins(weights - prior, is_visited)
        if self.rule == "ratios" and len(self.grid.axes) == 1 and not self.grid.axes[0].is_periodic:
            weights += (
                extrapolate_entropy(correction, is_visited)
                + extrapolate_entropy(correction[::-1], is_visited[::-1])[::-1]
            )
        if self.rule == "ratios" and self.level_offsets and isinstance(self.model, Lattice):
            # `count_transitions` samples one of each site's other states.
            move_counts = (self.model.state_count - 1) * pooled[:, 2:] / np.maximum(pooled[:, :1], 1e-300)
            weights -= compute_log_oversampling(self.grid, move_counts)
        return {"weights": weights, "entropy": entropy, "visited": is_visited, "pull": bias["pull"] + 1}

    def _apply_histogram_update(self, bias: Arrays, sums_since_refit: Arrays, pooled: Array) -> Array:
        """Apply the paper's update rules to the latest histogram, reweighted to the current weights."""
        visit_count = sums_since_refit["pooled"][:, COUNT].sum()
        log_reweighting = (
            np.log(max(visit_count, 1e-300))
            - self.compute_bias_per_bin(bias)
            - bias["log_norm"]
            - sums_since_refit["log_exposure"]
        )
        change = np.log(np.maximum(sums_since_refit["pooled"][:, COUNT] * np.exp(np.minimum(log_reweighting, 50)), 1.0))
        is_visited = pooled[:, COUNT] > 0
        if self.rule == "histogram" or is_visited.sum() < 2:
            return np.asarray(bias["weights"] + self.rate * change)
        # D(E) δA' = ε (ln h)', with ε in units of the median D. The gain is limited to 1, because more would overshoot.
        diffusion = pooled[is_visited, 2] / pooled[is_visited, WEIGHT]
        gain = np.minimum(
            self.rate * np.median(diffusion) / np.maximum(diffusion[1:] + diffusion[:-1], 1e-300) * 2, 1.0
        )
        weights = bias["weights"].copy()
        weights[is_visited] += np.cumsum(np.append(0.0, gain * np.diff(change[is_visited])))
        return weights

    def count_explored_bins(self, bias: Arrays, time_weighted_sums: Arrays) -> int:
        return int(np.count_nonzero(time_weighted_sums["pooled"][:, COUNT]))

    def has_gaps(self, totals: Arrays) -> bool:
        pooled = totals["pooled"]
        for column, level_offset in enumerate(self.level_offsets, 2):
            reachable = np.flatnonzero(pooled[:, column]) + level_offset
            if not pooled[reachable[(reachable >= 0) & (reachable < len(pooled))], COUNT].all():
                return True
        return False

    def get_incomplete_reason(self, estimate: Estimate, totals: Arrays) -> str | None:
        return "a level that one move can reach has not been visited" if self.has_gaps(totals) else None

    def describe_missing_evidence(self, replicates: Replicates) -> str | None:
        if self.energy_axis is None or not isinstance(self.model, DiscreteModel):
            return None
        counts = self.get_column(replicates, "count")
        by_group = (counts[0] - counts[1 : 1 + len(replicates.group_fractions)]).reshape(-1, *self.grid.shape)
        by_energy = np.array([flatten_other_axes(group, self.energy_axis).sum(1) for group in by_group])
        if self.level_offsets and self._is_mirrored:
            by_energy = by_energy + by_energy[:, ::-1]
        return describe_unconfirmed_end(self.grid.axes[self.energy_axis], by_energy)

    @property
    def _is_mirrored(self) -> bool:
        """Whether each level has as many states as its mirror image, with the opposite moves, so they share samples."""
        axis = self.grid.axes[0]
        return isinstance(self.model, DiscreteModel) and self.model.symmetry_energy == (axis.low + axis.high) / 2

    def compute_estimate(self, replicates: Replicates) -> Estimate:
        counts, weights = self.get_column(replicates, "count"), self.get_column(replicates, "weight")
        entropy = self.compute_wham_log_weights(replicates)
        if self.level_offsets:
            transitions = np.stack([self.get_column(replicates, f"jump {offset}") for offset in self.level_offsets], -1)
            if self._is_mirrored:
                counts, transitions = (counts + counts[:, ::-1], transitions + transitions[:, ::-1, ::-1])
                entropy = np.fmax(entropy, entropy[:, ::-1])
            entropy = fit_surface(
                create_transition_edges(counts, transitions, self.level_offsets), entropy, self.grid.shape
            )
        open_ends = self._find_open_ends(replicates)
        log_state_count = (
            self.model.log_state_count if isinstance(self.model, DiscreteModel) and not np.any(open_ends) else None
        )
        entropy = entropy - compute_log_sum(entropy)[:, None] + (log_state_count or 0.0)

        def compute_mean(column: str) -> Array:
            return divide_sums(self.get_column(replicates, column), weights) if column in self.columns else 0 * weights

        return Estimate(
            "entropy",
            self.grid,
            None,
            replicates.group_fractions,
            entropy,
            self.get_column(replicates, "count")[0],
            energy_axis=self.energy_axis,
            moments=np.stack([compute_mean(f"moment {power}") for power in (1, 2, 3)], -1)
            if self.has_moments
            else None,
            means={
                name: np.stack([compute_mean(f"mean of {name}"), compute_mean(f"slope of {name}")], -1)
                for name in self.averaged_names
            },
            open_ends=open_ends,
            is_absolute=log_state_count is not None,
        )
