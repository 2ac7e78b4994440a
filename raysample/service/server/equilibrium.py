"""The run state of a method that samples in equilibrium."""

import math
from dataclasses import dataclass

import numpy as np

from raysample.arrays import Arrays
from raysample.methods.base import EquilibriumMethod
from raysample.service.server.convergence import ConvergenceReport, ExplorationState, assess_convergence
from raysample.service.server.run_state import CHUNK_GROWTH_FACTOR, RunState
from raysample.statistics.samples import Samples

_STABLE_REFITS_TO_FREEZE = 3
_FROZEN_GROWTH_FRACTION = 0.1  # the fraction of the total steps that a round of chunks adds under a frozen bias


@dataclass
class EquilibriumRunState(RunState):
    """The history has one row per assessment. The run converges when the error meets its target and all checks pass."""

    def merge_samples(self, samples: Samples) -> None:
        super().merge_samples(samples)
        if samples.reservoir and self.is_equilibrating and self.startup.bias_freeze_step:
            self.startup = self.startup.extend_reservoir(self.run_spec, samples.reservoir, self.block_sums.step_count)

    def get_chunk_steps(self, walker_count: int) -> float:
        return (
            _FROZEN_GROWTH_FRACTION * self.block_sums.step_count / walker_count
            if self.startup.bias_freeze_step
            else self.counters.chunk_steps
        )

    def _update_schedule(self, weighted_sums: Arrays, walker_count: int) -> None:
        """Keep chunks short while walkers explore new bins, and then grow them with the total step count."""
        counters, method = self.counters, self.run_spec.method
        assert isinstance(method, EquilibriumMethod)
        bin_count = method.count_explored_bins(self.bias, weighted_sums)
        if bin_count > counters.explored_bin_count * (1 + method.max_new_bin_fraction) or method.is_large_bias_update(
            self.bias
        ):
            counters.explored_bin_count = max(bin_count, counters.explored_bin_count)
            counters.equilibration_step, counters.stable_refit_count = self.block_sums.step_count, 0
            counters.next_assessment_step = 2 * self.block_sums.step_count
            counters.chunk_steps = max(counters.chunk_steps / CHUNK_GROWTH_FACTOR**2, method.initial_chunk_steps)
        else:
            counters.stable_refit_count += 1
            max_steps = method.chunk_growth_fraction * self.block_sums.step_count / walker_count
            counters.chunk_steps = max(
                min(counters.chunk_steps * CHUNK_GROWTH_FACTOR, max_steps), method.initial_chunk_steps
            )
        if self.is_equilibrating:
            is_equilibrated = (
                counters.stable_refit_count >= _STABLE_REFITS_TO_FREEZE
                and self.block_sums.step_count >= 2 * counters.equilibration_step
            )
            self.startup = self.startup.advance_equilibration(
                self.run_spec, self.block_sums, is_equilibrated, walker_count
            )
            self.walker_states = self.walker_states if self.is_equilibrating else {}
        elif self.startup.ancestor_count:
            self.startup = self.startup.advance_production(self.block_sums, counters.equilibration_step, walker_count)

    def assess_convergence(self, walker_count: int) -> ConvergenceReport:
        counters = self.counters
        exploration = ExplorationState(
            counters.explored_bin_count, counters.equilibration_step, counters.stable_refit_count
        )
        # Production walkers inherit the round trips of the equilibration walkers.
        independent_count = min(self.startup.ancestor_count or walker_count, walker_count)
        return assess_convergence(self.run_spec, self.block_sums, self.bias, exploration, independent_count)

    def record_history(self, assessment: ConvergenceReport) -> None:
        if assessment.step_count > (self.history[-1]["steps"] if self.history else 0):
            row = {"steps": assessment.step_count, "seconds": self.counters.sampling_seconds, "error": assessment.error}
            metrics = {"drift": math.nan} | assessment.metrics
            self._append_history_row(row | {"round_trips": self.count_round_trips()} | dict(sorted(metrics.items())))

    def schedule_assessment(self, assessment: ConvergenceReport) -> None:
        """Schedule the next assessment at the step where the error is predicted to reach its target."""
        target_error = self.run_spec.config.target_error
        factor = (
            1.03 * (assessment.error_bound / target_error) ** 2
            if target_error and math.isfinite(assessment.error)
            else 2.0
        )
        factor = float(np.clip(factor, 1.25 if assessment.failed_checks else 1.08, 2.0))
        self.counters.next_assessment_step = max(
            int(assessment.step_count * factor), 2 * self.counters.equilibration_step
        )

    def get_stop_decision(self, assessment: ConvergenceReport) -> tuple[str, str] | None:
        config = self.run_spec.config
        if assessment.error_bound <= config.target_error and not assessment.failed_checks:
            return "converged", f"the error reached stop.error = {config.target_error:g}"
        if assessment.cannot_converge and assessment.error <= config.target_error / 2 and not config.has_budget:
            return "stopped", f"not converged: {assessment.failed_checks[0]}"
        return assessment.stop_decision
