"""The run state of a method that follows a schedule of stages."""

import math
from dataclasses import dataclass, replace

import numpy as np

from raysample.arrays import Arrays
from raysample.methods.minimum import select_min_energy_state
from raysample.methods.scheduled import MethodStatus, RunProgress, ScheduledMethod
from raysample.service.server.convergence import ConvergenceReport
from raysample.service.server.run_state import CHUNK_GROWTH_FACTOR, RunState
from raysample.statistics.blocks import add_rows
from raysample.statistics.samples import Samples

_ASSESSMENT_GROWTH_FACTOR = 1.25  # the ratio of the step counts of consecutive assessments


@dataclass
class ScheduledRunState(RunState):
    """The history has one row per stage, and the method makes the stop decision."""

    @property
    def _method(self) -> ScheduledMethod:
        assert isinstance(self.run_spec.method, ScheduledMethod)
        return self.run_spec.method

    def __post_init__(self) -> None:
        self.method_state = self.method_state or self._method.create_method_state(self.run_spec.group_count)

    def merge_samples(self, samples: Samples) -> None:
        super().merge_samples(samples)
        if samples.step_count:
            sums = np.zeros(self.block_sums.shape)
            add_rows(sums, samples)
            self._method.accumulate_chunk(self.method_state, sums, samples.accumulators)
            self.counters.last_chunk_steps = samples.step_count / samples.walker_count

    def _get_progress(self, walker_count: int) -> RunProgress:
        seconds = 0.0 if self.run_spec.config.run.deterministic else self.counters.sampling_seconds
        return RunProgress(self.block_sums.step_count, seconds, walker_count)

    def _update_schedule(self, weighted_sums: Arrays, walker_count: int) -> None:
        counters = self.counters
        schedule_step, stage_metrics = self._method.advance_schedule(
            self.method_state, self._get_progress(walker_count)
        )
        self.bias = self.bias | {"stage": np.array([schedule_step.stage])}
        # Stay near the measured chunk length, since the server refits after half a round of chunks.
        counters.chunk_steps = max(
            min(schedule_step.max_chunk_steps, CHUNK_GROWTH_FACTOR * counters.last_chunk_steps), 1.0
        )
        counters.max_chunk_seconds = schedule_step.max_seconds if math.isfinite(schedule_step.max_seconds) else 0.0
        if stage_metrics:
            self._record_stage(stage_metrics)
        if self._method.get_stop_decision(self.method_state, self._get_progress(walker_count)):
            counters.next_assessment_step = 0

    def adjust_chunk_seconds(self, min_seconds: float, max_seconds: float) -> tuple[float, float]:
        """No minimum duration is needed: walkers block on each reply, which provides back-pressure."""
        return 0.0, min(max_seconds, self.counters.max_chunk_seconds or max_seconds)

    def _record_stage(self, metrics: dict[str, float]) -> None:
        """Append a history row, replacing any row that a checkpoint wrote during the same stage."""
        column = self._method.stage_column
        if self.history and self.history[-1][column] == metrics[column]:
            self.history.pop()
        row = {"steps": self.block_sums.step_count, "seconds": self.counters.sampling_seconds, "error": math.nan}
        self._append_history_row(row | metrics | self._get_min_energy_metric())

    def _get_min_energy_metric(self) -> dict[str, float]:
        return {"lowest_energy": math.nan if self.min_energy_state is None else float(self.min_energy_state[0])}

    def _build_report(self, status: MethodStatus, walker_count: int) -> ConvergenceReport:
        last_row = self.history[-1] if self.history else {}  # the fallback while a new stage has no samples
        metrics = status.metrics or {name: last_row[name] for name in last_row if name not in ("steps", "seconds")}
        progress = {} if status.progress is None else {"progress": status.progress}
        return ConvergenceReport(
            self.block_sums.step_count,
            error=metrics.get("error", math.nan),
            failed_checks=status.failed_checks,
            metrics=progress | metrics | self._get_min_energy_metric(),
            result_tables=status.result_tables,
            summary=status.summary,
            stop_decision=self._method.get_stop_decision(self.method_state, self._get_progress(walker_count)),
        )

    def assess_convergence(self, walker_count: int) -> ConvergenceReport:
        return self._build_report(
            self._method.compute_status(self.method_state, self._get_progress(walker_count)), walker_count
        )

    def finalize_report(self, assessment: ConvergenceReport, walker_count: int) -> ConvergenceReport:
        minimum = self._compute_minimum()
        walker_states = (self.walker_states[slot] for slot in sorted(self.walker_states))
        status = self._method.compute_checkpoint_status(
            self.method_state, self._get_progress(walker_count), walker_states, minimum
        )
        if self._method.stage_column in status.metrics:
            self._record_stage(status.metrics)
        elif self.history:  # the new stage has no samples yet
            self.history[-1] = self.history[-1] | status.metrics
            status = replace(status, metrics={})
        report = self._build_report(status, walker_count)
        minimum = select_min_energy_state(minimum, status.min_energy_state)
        minimum_metric = {} if minimum is None else {"lowest_energy": float(minimum[0])}
        return self._attach_minimum(replace(report, metrics=report.metrics | minimum_metric), minimum)

    def record_history(self, assessment: ConvergenceReport) -> None:
        """Do nothing: `_record_stage` writes the history."""

    def schedule_assessment(self, assessment: ConvergenceReport) -> None:
        self.counters.next_assessment_step = (
            0 if assessment.stop_decision else int(_ASSESSMENT_GROWTH_FACTOR * assessment.step_count)
        )

    def get_stop_decision(self, assessment: ConvergenceReport) -> tuple[str, str] | None:
        return assessment.stop_decision
