"""Unbiased sampling at one temperature: the baseline against which the other methods are measured."""

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.errors import InputError
from raysample.lanes import Kind, RandomStreams, Value, parameter
from raysample.methods.base import MethodSettings, SystemSpec
from raysample.methods.binned import COUNT, Sample
from raysample.methods.thermal import ThermalMethod
from raysample.space.expressions import Quantities
from raysample.space.grid import GridPosition
from raysample.statistics.estimate import Estimate, compute_logs
from raysample.statistics.samples import Replicates


class UnbiasedSettings(MethodSettings):
    def build_method(self, system_spec: SystemSpec) -> Unbiased:
        return Unbiased(system_spec)


class Unbiased(ThermalMethod):
    """Walkers are not confined to the grid, so each group's last row tallies the samples outside it."""

    description = "sampling without a bias"
    includes_outside_samples = True
    can_fill_gaps = False

    def __init__(self, system_spec: SystemSpec) -> None:
        super().__init__(system_spec, "unbiased", min_axis_count=0)
        if not (self.variables or self.observables):
            raise InputError("method: 'unbiased' needs a CV or an observable to measure")
        self.row_count += 1

    def compute_potential(self, quantities: Quantities) -> Value:
        return quantities["energy"] * parameter(1 / self.temperature)  # type: ignore[no-any-return]

    def compute_sample(self, quantities: Quantities, cell: GridPosition, random: RandomStreams) -> Sample:
        return Sample(1.0, self.weight_observables(quantities, 1.0), cell, [])

    def tally_off_grid_data(self, quantities: Quantities, cell: GridPosition, sample: Sample, group: Value) -> None:
        super().tally_off_grid_data(quantities, cell, sample, group)
        self.add_row(group, parameter(self.row_count - 1, Kind.INT), ~cell.is_inside, [1.0, *sample.terms])

    def compute_bias_per_bin(self, bias: Arrays) -> Array:
        return np.zeros(self.grid.size)

    def count_explored_bins(self, bias: Arrays, time_weighted_sums: Arrays) -> int:
        return 0

    def get_incomplete_reason(self, estimate: Estimate, totals: Arrays) -> str | None:
        if unvisited_count := int((estimate.bin_counts == 0).sum()):
            return f"{unvisited_count} bins were never visited, so without a bias they may contain another basin"
        return None

    def compute_averages(self, replicates: Replicates, log_weight: Array) -> Arrays:
        sums = replicates.sums[:, : self.grid.size].sum(1) + replicates.sums[:, -1]
        return {name: sums[:, self.columns.index(f"mean of {name}")] / sums[:, COUNT] for name in self.observables}

    def compute_estimate(self, replicates: Replicates) -> Estimate:
        return self.create_estimate(replicates, compute_logs(self.get_column(replicates, "count")))
