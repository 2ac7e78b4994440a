"""Detection of a discrete model's states beyond the ends of a CV's range, from the proposed moves."""

import math
from collections.abc import Sequence

from raysample.arrays import Arrays
from raysample.lanes import Kind, Local, Sums, Value, where
from raysample.models.base import DiscreteModel, Model
from raysample.space.grid import GridPosition
from raysample.space.variables import Variable

# Rows: for each end of each axis, the kernel calls that proposed a move past it; then the sweep count.
ACCUMULATOR_KEY = "proposals_past_ends"
_MIN_SWEEPS_PER_BIN = 1000


def count_accumulator_rows(model: Model, variables: Sequence[Variable]) -> int:
    """Return 0 if `model` is continuous or declares the bounds of every CV, and so needs no `RangeEndCounter`."""
    has_unknown_bounds = any(math.isinf(bound) for variable in variables for bound in variable.value_bounds)
    return 2 * len(variables) + 1 if isinstance(model, DiscreteModel) and has_unknown_bounds else 0


class RangeEndCounter:
    """Kernel code that flags the range ends past which a move was proposed, and counts the sweeps."""

    def __init__(self, axis_count: int) -> None:
        self._flags = Local(2 * axis_count, Kind.BOOL)
        self._flags.fill_elements(False)
        self._sweep_count = Local.from_value(0.0)

    def record_proposal(self, cell: GridPosition) -> None:
        for axis_index, position in enumerate(cell.axis_positions):
            self._flags[2 * axis_index] |= ~position.is_inside & (position.fraction < 0.5)
            self._flags[2 * axis_index + 1] |= ~position.is_inside & (position.fraction >= 0.5)

    def record_sweep(self) -> None:
        self._sweep_count.value += 1.0

    def flush_sums(self, is_counted: Value) -> None:
        for row, count in enumerate([*self._flags, self._sweep_count.value]):
            Sums(ACCUMULATOR_KEY, 1).add_terms(row, [where(is_counted, count.cast_to(Kind.REAL), 0.0)])


def close_unreached_ends(open_ends: list[tuple[bool, bool]], totals: Arrays, bin_count: int) -> list[tuple[bool, bool]]:
    """Close each end past which no move was proposed in `_MIN_SWEEPS_PER_BIN` sweeps per bin: it is impassable."""
    counts = totals.get(ACCUMULATOR_KEY)
    if counts is None or counts[-1] < _MIN_SWEEPS_PER_BIN * bin_count:
        return open_ends
    return [
        (is_low_open and bool(low_count), is_high_open and bool(high_count))
        for (is_low_open, is_high_open), (low_count, high_count) in zip(
            open_ends, counts[:-1].reshape(-1, 2), strict=True
        )
    ]
