"""The staged start: a few equilibration walkers fit the bias and mix, and production walkers are resampled from them.

Walkers lag behind a changing bias, all in the same direction, so their variance does not show the error. In production
walkers that error would persist for longer than the run, so the bias is frozen before the reservoir is filled. Each
group's production walkers descend only from its equilibration walkers, so the groups are independent and start in
equilibrium.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.config.run_spec import RunSpec
from raysample.diagnostics.mixing import find_unmixed_observable, reset_current_window
from raysample.methods.binned import BinnedMethod
from raysample.samplers import reservoir as reservoirs
from raysample.samplers.reservoir import GROUP, PRIORITY, WEIGHT
from raysample.statistics.blocks import BlockSums

_STEP_KEY = "pool_step"
# Thresholds in round trips per walker:
_TRIPS_TO_FREEZE = 0.5  # in the late blocks, which shows that walkers can traverse the range under the bias
_TRIPS_TO_PRODUCTION = 1.5  # under the frozen bias
_BURN_IN_FRACTION = 1 / 3  # the initial fraction of the frozen interval, which is excluded from the reservoir
_TRIPS_TO_UNFREEZE = 2.0  # before production walkers can follow a changing bias
_MAX_FREEZE_RATIO = 4  # the bias is refitted if it stays frozen for this multiple of `bias_freeze_step`


@dataclass(frozen=True)
class StartupState:
    bias_freeze_step: int = 0  # 0 while the bias is being refitted
    round_trips_at_freeze: Array | None = None  # per CV, at `bias_freeze_step`
    reservoir: Arrays = field(default_factory=dict)
    production_step: int = 0  # the step at which production started, or 0
    ancestor_count: int = 0  # the number of equilibration walkers at `production_step`

    def extend_reservoir(self, run_spec: RunSpec, new_states: Arrays, step: int) -> Self:
        reservoir = reservoirs.concatenate_rows(
            [self.reservoir, new_states | {_STEP_KEY: np.full(reservoirs.count_rows(new_states), step)}]
        )
        if reservoir[_STEP_KEY][0] < (
            min_step := self.bias_freeze_step + _BURN_IN_FRACTION * (step - self.bias_freeze_step)
        ):
            reservoir = reservoirs.select_rows(reservoir, reservoir[_STEP_KEY] >= min_step)
        return replace(
            self, reservoir=reservoirs.subsample_rows(reservoir, reservoirs.compute_capacity(run_spec.walker_bytes))
        )

    def advance_equilibration(
        self, run_spec: RunSpec, block_sums: BlockSums, is_equilibrated: bool, walker_count: int
    ) -> StartupState:
        """Return the next state, or `self`. `is_equilibrated` means that the walkers no longer explore new bins."""
        method = run_spec.method
        late_sums = block_sums.sum_late_blocks()
        round_trips = block_sums.sum_accumulator("trips")
        assert isinstance(method, BinnedMethod) and round_trips is not None
        if not is_equilibrated or block_sums.step_count > (1 + _MAX_FREEZE_RATIO) * self.bias_freeze_step > 0:
            return StartupState()
        if self.round_trips_at_freeze is None:
            can_freeze = late_sums["trips"].min() >= _TRIPS_TO_FREEZE * walker_count and not method.has_gaps(late_sums)
            return StartupState(block_sums.step_count, round_trips) if can_freeze else self
        if (round_trips - self.round_trips_at_freeze).min() < _TRIPS_TO_PRODUCTION * walker_count:
            return self
        if not late_sums["memory"].any() or find_unmixed_observable(method.mixing_observables, late_sums):
            return self
        if not self.reservoir or len(np.unique(self.reservoir[GROUP])) < run_spec.group_count:
            return self
        reservoir = {name: column for name, column in self.reservoir.items() if name not in (_STEP_KEY, PRIORITY)}
        reservoir["memory"] = reset_current_window(reservoir["memory"])
        return replace(self, reservoir=reservoir, production_step=block_sums.step_count, ancestor_count=walker_count)

    def advance_production(self, block_sums: BlockSums, equilibration_step: int, walker_count: int) -> Self:
        """If production walkers explore new bins, the bias is refitted and each walker must mix independently."""
        ancestor_count = self.ancestor_count if equilibration_step <= self.production_step else 0
        is_frozen = ancestor_count and block_sums.sum_late_blocks()["trips"].min() < _TRIPS_TO_UNFREEZE * walker_count
        return replace(
            self,
            ancestor_count=ancestor_count,
            bias_freeze_step=self.bias_freeze_step or block_sums.step_count if is_frozen else 0,
        )


def select_initial_states(
    run_spec: RunSpec, reservoir: Arrays, saved_states: Iterable[Arrays], group_ids: Sequence[int]
) -> Arrays:
    """Return the states to resample from: for each group its rows in `saved_states`, or else in `reservoir`."""
    weighted_states = [state | {WEIGHT: np.ones(reservoirs.count_rows(state))} for state in saved_states]
    selections, max_rows = [], max(reservoirs.compute_capacity(run_spec.walker_bytes) // len(group_ids), 1)
    for group_id in group_ids:
        group_states: list[Arrays] = []
        for states in weighted_states:
            if sum(map(reservoirs.count_rows, group_states)) < max_rows:
                group_states.append(
                    reservoirs.select_rows(states, np.flatnonzero(states[GROUP][:, 0] == group_id)[:max_rows])
                )
        group_rows = reservoirs.concatenate_rows(group_states)
        selections.append(
            group_rows
            if reservoirs.count_rows(group_rows)
            else reservoirs.select_rows(reservoir, reservoir[GROUP][:, 0] == group_id)
        )
    return reservoirs.concatenate_rows(selections)
