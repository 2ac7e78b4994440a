"""The bounded samples that walkers send with their sums: forces for the fit, and visits for the joint histograms."""

from collections.abc import Sequence

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.lanes import Kind, Local, PerWalker, RandomStreams, Table, Value, each, minimum, sqrt, where
from raysample.methods.base import MAX_GROUP_COUNT

# The slots are distributed evenly over the sweeps of one kernel call.
_FORCE_SLOTS, _MAX_VISIT_SLOTS, _MAX_VISIT_VALUES = 8, 128, 1536
_WALKERS_PER_HELD_OUT = 4
_MAX_STATES = 4096  # per tally; the server retains only a sample of the states
GROUP_COLUMN = ".group"  # a state column, equal for all states of one walker. No CV can have this name.


class RecordLayout:
    """The layout of a walker's record: its last state, its group, its force slots, then its visit slots.

    A force slot holds a flag that it is filled, ln of the weight, the strength, the positions and the forces. A visit
    slot holds the sum of its sweeps' priorities, then the priority and the bins of the selected sweep.
    """

    def __init__(
        self,
        state_width: int,
        cv_count: int,
        force_slot_count: int = _FORCE_SLOTS,
        max_visit_slots: int = _MAX_VISIT_SLOTS,
    ) -> None:
        self.force_slot_count = force_slot_count
        self.group_column, self.force_width, self.visit_width = state_width, 3 + 2 * cv_count, 2 + cv_count
        self.visit_offset = state_width + 1 + force_slot_count * self.force_width
        self.visit_slot_count = min(max_visit_slots, _MAX_VISIT_VALUES // cv_count)
        self.width = self.visit_offset + self.visit_slot_count * self.visit_width

    def split_records(self, records: Array) -> tuple[Array, Array, Arrays]:
        """Return the states with group and coordinates, the forces with a leading held-out flag, and the visits."""
        state_groups = (np.arange(len(records)) % MAX_GROUP_COUNT).astype(records.dtype)
        states = np.column_stack([records[:, : self.group_column], state_groups, records[:, self.width :]])[
            :_MAX_STATES
        ]
        forces = records[:, self.group_column + 1 : self.visit_offset].astype(np.float32).reshape(-1, self.force_width)
        is_filled = forces[:, 0] > 0
        forces[:, 0] = (np.arange(len(records)) % _WALKERS_PER_HELD_OUT == 0).repeat(self.force_slot_count)
        visits = records[:, self.visit_offset : self.width].reshape(-1, self.visit_width)
        groups = records[:, self.group_column].repeat(self.visit_slot_count)
        return (
            states,
            forces[is_filled],
            {"weights": visits[:, 0] * visits[:, 1], "bins": visits[:, 2:], "groups": groups},
        )


class Recorder:
    """Kernel code that writes a walker's record in a `RecordLayout`."""

    def __init__(self, layout: RecordLayout, group: Value) -> None:
        self._layout, self._record = layout, PerWalker("record", layout.width, in_place=True)
        self._sweep_index = Local.from_value(0.0, varying=False)
        self._record[layout.group_column] = group
        for slot in each(layout.force_slot_count):
            self._record[self._get_force_offset(slot)] = 0.0
        for slot in each(layout.visit_slot_count):
            self._record[self._get_visit_offset(slot)] = 0.0

    def _get_force_offset(self, slot: Value | int) -> Value | int:
        return self._layout.group_column + 1 + slot * self._layout.force_width

    def _get_visit_offset(self, slot: Value | int) -> Value | int:
        return self._layout.visit_offset + slot * self._layout.visit_width

    def _compute_slot_index(self, slot_count: int) -> Value:
        return minimum(
            self._sweep_index.value * slot_count / Table("sweeps", kind=Kind.INT)[0], slot_count - 1
        ).cast_to(Kind.INT)

    def record_state(self, columns: Sequence[Value]) -> None:
        for column, value in enumerate(columns):
            self._record[column] = value

    def record_forces(self, columns: Sequence[Value]) -> None:
        """Write `columns` to the current force slot, which retains the values of its last sweep."""
        start = self._get_force_offset(self._compute_slot_index(self._layout.force_slot_count))
        self._record[start] = 1.0
        for offset, value in enumerate(columns, 1):
            self._record[start + offset] = value

    def record_visit(self, bins: Sequence[Value], weight: Value, random: RandomStreams) -> None:
        """End a sweep. A visit's priority for its slot is sqrt(`weight`), since low weights sample the rare bins."""
        record, start, priority = (
            self._record,
            self._get_visit_offset(self._compute_slot_index(self._layout.visit_slot_count)),
            sqrt(weight),
        )
        record[start] = priority_sum = record[start] + priority
        is_selected = random.draw_uniform() * priority_sum <= priority
        for offset, value in enumerate([priority, *bins], 1):
            record[start + offset] = where(is_selected, value, record[start + offset])
        self._sweep_index.value += 1.0
