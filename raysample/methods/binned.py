"""The base class of the methods that tally samples on a grid."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.diagnostics.mixing import MixingCounter, compute_cv_features, create_window_state, reduce_window_moments
from raysample.diagnostics.round_trips import RoundTripCounter, compute_trip_thresholds, create_trip_state
from raysample.errors import InputError, RunError
from raysample.lanes import Kind, Operand, RandomStreams, Sums, Value, parameter, where
from raysample.limits import MAX_AXES, MAX_BINS
from raysample.methods.base import EquilibriumMethod, SystemSpec
from raysample.models.base import ContinuousModel
from raysample.space.expressions import Quantities
from raysample.space.grid import Axis, Grid, GridPosition
from raysample.statistics.estimate import Estimate, compute_logs
from raysample.statistics.log_sums import compute_log_sum
from raysample.statistics.samples import Replicates

COUNT, WEIGHT = 0, 1  # the first columns of both tables
_MAX_OUTSIDE_SAMPLES = 3e7
# The fraction of samples that one refit moves to other bins; an RMS bias change of 0.4 kT moves this fraction.
_LARGE_UPDATE_FRACTION = 0.15


class Sample(NamedTuple):
    """One walker's contribution at the end of a sweep."""

    weight: Operand  # removes the bias, up to a factor that is constant in the bin
    terms: list[Operand]  # the remaining columns of the row in the "grouped" sums
    pooled_cell: GridPosition
    pooled_terms: list[Operand]  # the remaining columns of the "pooled" sums, to which the bias is fitted


class BinnedMethod(EquilibriumMethod):
    """Tallies each sample twice: by group for the result, and pooled for the bias.

    The bias entry "log_norm" is ln of the sum of exp(-potential) over the grid, up to a constant. It is the
    normalization that lets WHAM combine tallies from different biases.
    """

    includes_outside_samples = False  # whether states outside the grid contribute to averages
    uses_equilibration_walkers = False  # whether a run with many walkers equilibrates a few of them first

    def __init__(self, system_spec: SystemSpec, columns: list[str], min_axis_count: int = 1) -> None:
        self.model, self.observables = system_spec.model, system_spec.observables
        self.variables = system_spec.biased_variables
        self.grid = Grid(tuple(variable.axis for variable in self.variables))
        remedy = ", or method.kind = 'tensor-abf', which needs no grid" * isinstance(self.model, ContinuousModel)
        if len(self.variables) > MAX_AXES:
            raise InputError(f"cv: a grid takes at most {MAX_AXES} CVs, not {len(self.variables)}; use fewer{remedy}")
        if len(self.variables) < min_axis_count:
            raise InputError(
                f"cv: this method takes {min_axis_count} to {MAX_AXES} CVs on its grid, not {len(self.variables)}"
            )
        if self.grid.size > MAX_BINS:
            raise InputError(
                f"cv: the grid has {self.grid.size:,} bins, and may have at most {MAX_BINS:,}; use fewer{remedy}"
            )
        self.row_count, self.columns = self.grid.size, ["count", "weight", *columns]
        self.mixing_observables = [name for axis in self.grid.axes for name in [axis.name] * 2] + [
            *self.observables,
            "energy",
        ]
        self.max_new_bin_fraction = 0.01 * (len(self.variables) > 1)

    def locate_cell(self, quantities: Quantities) -> GridPosition:
        return self.grid.combine_positions([variable.locate_bin(quantities) for variable in self.variables])

    @abstractmethod
    def compute_sample(self, quantities: Quantities, cell: GridPosition, random: RandomStreams) -> Sample: ...

    def add_row(self, group: Value, row: Value, is_counted: Value, terms: list[Operand]) -> None:
        index = where(is_counted & (group >= 0), 1 + group * parameter(self.row_count, Kind.INT) + row, 0)
        Sums("grouped", len(self.columns)).add_terms(
            index, [1.0, *terms, *[0.0] * (len(self.columns) - 1 - len(terms))]
        )

    def tally_off_grid_data(self, quantities: Quantities, cell: GridPosition, sample: Sample, group: Value) -> None:
        """Kernel code: tally the data that is not indexed by a grid bin."""

    def tally_sweeps(self, sweeps: Iterator[Quantities], group: Value, random: RandomStreams) -> None:
        trips, mixing = RoundTripCounter(self.grid), MixingCounter(len(self.mixing_observables))
        for quantities in sweeps:
            cell = self.locate_cell(quantities)
            sample = self.compute_sample(quantities, cell, random)
            self.add_row(group, cell.flat_index, cell.is_inside, [sample.weight, *sample.terms])
            pooled_cell = sample.pooled_cell
            row = where(group < 0, 0, where(pooled_cell.is_inside, 2 + pooled_cell.flat_index, 1))
            Sums("pooled", 2 + len(sample.pooled_terms)).add_terms(row, [1.0, sample.weight, *sample.pooled_terms])
            self.tally_off_grid_data(quantities, cell, sample, group)
            trips.record_sample(cell.axis_positions)
            observed = [
                where(cell.is_inside | self.includes_outside_samples, observable(quantities), 0.0)
                for observable in self.observables.values()
            ]
            mixing.record_sample(
                [
                    *compute_cv_features(self.grid.axes, cell.axis_positions),
                    *observed,
                    self.compute_residual_energy(quantities, cell),
                ]
            )
        trips.flush_sums(group >= 0)
        mixing.flush_sums(group >= 0)

    def compute_residual_energy(self, quantities: Quantities, cell: GridPosition) -> Operand:
        """Return the part of the energy that the CVs do not explain, in kT."""
        return 0.0

    @abstractmethod
    def compute_bias_per_bin(self, bias: Arrays) -> Array:
        """Return the bias potential at the centre of each bin, in kT."""

    def estimate_visit_counts(self, pooled: Array, bias: Arrays) -> Array:
        """Estimate each bin's visit count from `pooled`, as if the bin had the slope that it has under `bias`."""
        return pooled[:, COUNT]

    def has_gaps(self, totals: Arrays) -> bool:
        """Return whether a bin that is known to have states has no samples."""
        return False

    def attach_bias(self, estimate: Estimate, bias: Arrays) -> Estimate:
        return replace(estimate, bias=self.compute_bias_per_bin(bias))

    def create_walker_state(self, walker_count: int) -> Arrays:
        return {
            "trip_state": create_trip_state(self.grid, walker_count),
            "memory": create_window_state(len(self.mixing_observables), walker_count),
        }

    def create_initial_bias(self) -> Arrays:
        thresholds = compute_trip_thresholds(self.grid, np.zeros(self.grid.size, bool))
        return {"trip_marks": thresholds, "log_norm": np.zeros(1), "kept_moved": np.zeros(1)}

    def build_tables(self, bias: Arrays) -> Arrays:
        return {"trip_marks": bias["trip_marks"]}

    def get_sum_row_counts(self) -> dict[str, int]:
        return {
            "pooled": 2 + self.grid.size,
            "trips": len(self.grid.axes),
            "memory_moments": len(self.mixing_observables),
        }

    def reduce_sums(self, sums: Arrays, bias: Arrays) -> Arrays:
        pooled = sums["pooled"][2:].copy()
        inside_count = self.estimate_visit_counts(pooled, bias).sum()
        return {
            "pooled": pooled,
            "outside": sums["pooled"][1, :1].copy(),
            "trips": sums["trips"][:, 0].copy() if self.grid.axes else np.zeros(0),
            "memory": reduce_window_moments(sums["memory_moments"]),
            # ln of the WHAM denominator: the expected weight sum of each bin if it had one state.
            "log_exposure": np.log(max(inside_count, 1e-300)) - self.compute_bias_per_bin(bias) - bias["log_norm"],
        }

    def fit_bias_entries(self, bias: Arrays, sums_since_refit: Arrays, time_weighted_sums: Arrays) -> Arrays:
        """Return the method-specific entries of the next bias."""
        return {}

    def refit_bias(self, bias: Arrays, sums_since_refit: Arrays, time_weighted_sums: Arrays) -> Arrays:
        entries = self.fit_bias_entries(bias, sums_since_refit, time_weighted_sums) | {
            "trip_marks": compute_trip_thresholds(self.grid, time_weighted_sums["pooled"][:, COUNT] > 0)
        }
        bias_per_bin, counts = (
            self.compute_bias_per_bin(bias | entries),
            self.estimate_visit_counts(sums_since_refit["pooled"], bias | entries),
        )
        if counts.any():  # use the latest visits, so that "log_norm" is valid even if the bias is inaccurate
            entries["log_norm"] = compute_log_sum(
                (np.log(counts[counts > 0]) - (sums_since_refit["log_exposure"] + bias_per_bin)[counts > 0])[None]
            )
            entries["kept_moved"] = np.array(
                [
                    _compute_moved_fraction(
                        time_weighted_sums["pooled"][:, COUNT], bias_per_bin - self.compute_bias_per_bin(bias)
                    )
                ]
            )
        return entries

    def is_large_bias_update(self, bias: Arrays) -> bool:
        """After a large update the latest visits determine "log_norm" poorly, and all groups have that same error."""
        return bool(bias["kept_moved"][0] > _LARGE_UPDATE_FRACTION)

    def get_column(self, replicates: Replicates, name: str) -> Array:
        return replicates.sums[:, : self.grid.size, self.columns.index(name)]

    def compute_wham_log_weights(self, replicates: Replicates) -> Array:
        """Return ln of each bin's weight from its visits (WHAM), which is exact under any bias."""
        log_denominators = np.stack([totals["log_exposure"] for totals in replicates.totals])
        log_weights = compute_logs(self.get_column(replicates, "weight")) - log_denominators
        return np.asarray(np.where(self.get_column(replicates, "count") > 0, log_weights, log_weights[0] - 1))

    def check_totals(self, totals: Arrays) -> None:
        if not totals["pooled"][:, COUNT].any():
            check_range_sampled(self.grid.axes, totals["outside"][0] * self.relative_sweep_cost)

    @property
    def relative_sweep_cost(self) -> float:
        """The approximate cost of a sweep, relative to a sweep of a small continuous model."""
        return max(getattr(self.model, "site_count", 0) / 256, 1.0)

    def compute_metrics(self, totals: Arrays) -> dict[str, float]:
        return compute_histogram_metrics(totals["pooled"][:, COUNT])


def _compute_moved_fraction(counts: Array, potential_delta: Array) -> float:
    """Return the fraction of `counts` that moves to other bins if the potential increases by `potential_delta`."""
    fractions, log_weights = counts[counts > 0] / counts.sum(), np.log(counts[counts > 0]) - potential_delta[counts > 0]
    return float(abs(np.exp(log_weights - compute_log_sum(log_weights[None])) - fractions).sum() / 2)


def check_range_sampled(unvisited_axes: Sequence[Axis], outside_sample_count: float) -> None:
    if unvisited_axes and outside_sample_count > _MAX_OUTSIDE_SAMPLES:
        ranges = ", ".join(f"{axis.name} from {axis.low:g} to {axis.high:g}" for axis in unvisited_axes)
        raise RunError(f"no walker has found the range {ranges}; check that the model has states within cv min and max")


def compute_histogram_metrics(counts: Array) -> dict[str, float]:
    fractions = counts[counts > 0] / max(counts.sum(), 1.0)
    return {
        "coverage": len(fractions) / len(counts),
        "flatness": float(fractions.min() * len(fractions)) if len(fractions) else 0.0,
        "information_entropy": float(-(fractions * np.log(fractions)).sum()),
    }


def compute_occupancy_penalty(counts: Array) -> Array:
    """Return a potential that is lowest in the bins with the lowest `counts`, and vanishes as they become uniform.

    With flat-histogram weights alone, walkers spread over all visited bins, and few are next to the unvisited bins.
    """
    mean_count = counts.sum() / max(np.count_nonzero(counts), 1)
    return np.asarray(np.log(counts / max(mean_count, 1e-300) + 0.01))
