"""The base class of the fixed-temperature methods: reweighted averages, profiles of unbiased CVs, and states."""

from collections.abc import Sequence

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.errors import RunError
from raysample.lanes import Kind, Operand, PerWalker, Value, parameter, where
from raysample.methods.base import SystemSpec
from raysample.methods.binned import COUNT, WEIGHT, BinnedMethod, Sample
from raysample.models.base import ContinuousModel
from raysample.space.expressions import Quantities
from raysample.space.grid import GridPosition
from raysample.space.variables import Variable
from raysample.statistics.estimate import Estimate, Profile, compute_logs, divide_sums
from raysample.statistics.log_sums import compute_log_sum
from raysample.statistics.samples import Replicates

_MAX_ROUNDING_ERROR = 0.03  # the limit on the rounding error of the energy, in kT
# Reserved by `export states` and `export basins`.
_RESULT_COLUMNS = {"weight", "free_energy", "error", "basin", "state"}


class ThermalMethod(BinnedMethod):
    """In each group's rows, the bins of the grid are followed by the bins of each unbiased CV."""

    def __init__(
        self, system_spec: SystemSpec, method_kind: str, columns: Sequence[str] = (), min_axis_count: int = 1
    ) -> None:
        super().__init__(
            system_spec, [*(f"mean of {name}" for name in system_spec.observables), *columns], min_axis_count
        )
        self.temperature = system_spec.require_temperature(method_kind)
        self.target_error = system_spec.target_error / self.temperature if self.variables else 0.0
        self.all_variables = system_spec.variables
        self.unbiased_row_offsets: list[tuple[int, int]] = []  # (index in `all_variables`, first row)
        for cv_index, variable in enumerate(system_spec.variables):
            if not variable.is_biased:
                self.unbiased_row_offsets.append((cv_index, self.row_count))
                self.row_count += variable.axis.bin_count
        if isinstance(self.model, ContinuousModel):
            self.record_columns = ["weight", "energy", *(variable.axis.name for variable in system_spec.variables)]

    def weight_observables(self, quantities: Quantities, weight: Operand) -> list[Operand]:
        return [weight * observable(quantities) for observable in self.observables.values()]

    def compute_bin_weight(self, cell: GridPosition) -> Operand:
        """Return the per-bin factor by which `Sample.weight` is multiplied to remove the complete bias."""
        return 1.0

    def compute_residual_energy(self, quantities: Quantities, cell: GridPosition) -> Operand:
        return where(cell.is_inside | self.includes_outside_samples, self.compute_potential(quantities), 0.0)

    def tally_off_grid_data(self, quantities: Quantities, cell: GridPosition, sample: Sample, group: Value) -> None:
        is_counted, weight = (
            cell.is_inside | self.includes_outside_samples,
            sample.weight * self.compute_bin_weight(cell),
        )
        values = [variable.compute_value(quantities) for variable in self.all_variables]
        for cv_index, first_row in self.unbiased_row_offsets:
            position = self.all_variables[cv_index].axis.locate_bin(
                values[cv_index], self.all_variables[cv_index].pivot
            )
            self.add_row(
                group, parameter(first_row, Kind.INT) + position.bin_index, is_counted & position.is_inside, [weight]
            )
        if self.record_columns:
            record = PerWalker("record", len(self.record_columns), in_place=True)
            for column, value in enumerate([where(is_counted, weight, 0.0), quantities["energy"], *values]):
                record[column] = value

    def reduce_records(self, records: Array) -> Arrays:
        return super().reduce_records(records) | count_rounding_errors(records, self.temperature)

    def check_totals(self, totals: Arrays) -> None:
        super().check_totals(totals)
        check_rounding(totals, totals["outside"][0] + totals["pooled"][:, COUNT].sum())

    def compute_averages(self, replicates: Replicates, log_weight: Array) -> dict[str, Array]:
        if not self.observables:
            return {}
        probabilities = np.exp(log_weight - compute_log_sum(log_weight)[:, None])
        weights = self.get_column(replicates, "weight")
        return {
            name: np.nansum(probabilities * divide_sums(self.get_column(replicates, f"mean of {name}"), weights), 1)
            for name in self.observables
        }

    def create_estimate(self, replicates: Replicates, log_weight: Array) -> Estimate:
        profiles = []
        for cv_index, first_row in self.unbiased_row_offsets:
            axis = self.all_variables[cv_index].axis
            sums = replicates.sums[:, first_row : first_row + axis.bin_count]
            profiles.append(Profile(axis, compute_logs(sums[..., WEIGHT]), sums[0, :, COUNT]))
        states = {}
        if isinstance(self.model, ContinuousModel):
            states = create_state_table(replicates.totals[0]["list_states"], self.all_variables, self.model.labels)
        return Estimate(
            "free_energy",
            self.grid,
            self.temperature,
            replicates.group_fractions,
            log_weight,
            self.get_column(replicates, "count")[0],
            averages=self.compute_averages(replicates, log_weight),
            profiles=profiles,
            states=states,
            open_ends=[] if self.includes_outside_samples else [variable.has_open_ends for variable in self.variables],
        )


def count_rounding_errors(records: Array, temperature: float) -> Arrays:
    errors = records[:, 1] / temperature * np.finfo(records.dtype).eps
    counts = [len(records), (errors < -_MAX_ROUNDING_ERROR).sum(), (errors > _MAX_ROUNDING_ERROR).sum()]
    return {"huge_energies": np.array(counts, float)}


def check_rounding(totals: Arrays, sample_count: float) -> None:
    record_count, low_count, high_count = totals.get("huge_energies", np.zeros(3))
    if low_count or (record_count > 200 and high_count == record_count and sample_count > 1e5):
        raise RunError(
            f"the energy is so {'low' if low_count else 'high'} "
            f"that its rounding error exceeds {_MAX_ROUNDING_ERROR:g} kT. "
            f"{'Either it is unbounded below, or it' if low_count else 'Possibly it'} has a large constant term: "
            "subtract that constant, or set run.precision = 'double'"
        )


def create_state_table(records: Array, variables: Sequence[Variable], labels: Sequence[str]) -> Arrays:
    """Return the state columns. A CV equal to the quantity of its name appears once; other clashes get model.NAME."""
    weights, energies, *columns = records[records[:, 0] > 0].T
    cv_columns = {variable.axis.name: column for variable, column in zip(variables, columns, strict=False)}
    taken_names = _RESULT_COLUMNS | {cv.axis.name for cv in variables if cv.formula.text != cv.axis.name}

    def qualify_name(name: str) -> str:
        return f"model.{name}" if name in taken_names else name

    coordinates = dict(zip(map(qualify_name, labels), columns[len(variables) :], strict=True))
    states = {"weight": weights / weights.sum(), qualify_name("energy"): energies} | cv_columns
    return states | {name: column for name, column in coordinates.items() if name not in states}
