"""The accumulated state of a run, and its refit, assessment and stop rules. Uses no threads and no clock."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Self

from raysample.arrays import Array, Arrays
from raysample.config.run_spec import RunSpec
from raysample.methods.minimum import EnergyMinimizer, create_minimum_table, select_min_energy_state
from raysample.service.server import state_format1
from raysample.service.server.convergence import ConvergenceReport
from raysample.service.server.counters import Counters
from raysample.service.server.startup import StartupState
from raysample.statistics.accumulators import drop_prefixed_keys, sum_accumulators
from raysample.statistics.blocks import BlockSums
from raysample.statistics.samples import Samples

_MAX_HISTORY_ROWS = 1024
CHUNK_GROWTH_FACTOR = 1.5


@dataclass
class RunState(ABC):
    run_spec: RunSpec
    block_sums: BlockSums
    bias: Arrays
    counters: Counters
    walker_states: dict[int, Arrays] = field(default_factory=dict)  # the last saved state of each slot
    history: list[dict[str, float]] = field(default_factory=list)
    method_state: Arrays = field(default_factory=dict)  # owned by the method
    min_energy_state: Array | None = None  # the lowest energy seen, and its state
    startup: StartupState = field(default_factory=StartupState)
    minimize: EnergyMinimizer = field(default_factory=EnergyMinimizer)

    @classmethod
    def restore_state(cls, run_spec: RunSpec, saved_state: dict[str, Any], history: list[dict[str, float]]) -> Self:
        """Restore the output of `serialize_state`, or create the initial state if `saved_state` is empty."""
        method = run_spec.method
        shape = run_spec.group_count, method.row_count, len(method.columns)
        if not saved_state:
            initial_walker_count = run_spec.equilibration_walker_count or run_spec.config.cpu_walker_count
            counters = Counters(
                chunk_steps=method.initial_chunk_steps,
                next_assessment_step=4 * method.initial_chunk_steps * initial_walker_count,
            )
            return cls(run_spec, BlockSums(shape), run_spec.create_initial_bias(), counters)
        blocks = [state_format1.decode_block(block) for block in saved_state["blocks"]]
        # Copy, because arrays from Ray's object store are read-only.
        block_sums = BlockSums(shape, blocks, saved_state["ancient"], saved_state["recent"]).copy()
        walker_states, method_state = dict(saved_state["walkers"]), sum_accumulators([saved_state["book"]])
        counters = state_format1.decode_counters(saved_state["counters"])
        startup = state_format1.decode_startup(saved_state["stage"])
        # A run may be resumed with too few walkers for an equilibration stage.
        startup = startup if startup.production_step or run_spec.equilibration_walker_count else StartupState()
        return cls(
            run_spec,
            block_sums,
            saved_state["bias"],
            counters,
            walker_states,
            list(history),
            method_state,
            saved_state["lowest"],
            startup,
        )

    def copy(self) -> Self:
        block_sums = self.block_sums.copy()
        counters = replace(self.counters)
        method_state = sum_accumulators([self.method_state])
        walker_states, history = dict(self.walker_states), list(self.history)
        return replace(
            self,
            block_sums=block_sums,
            counters=counters,
            walker_states=walker_states,
            history=history,
            method_state=method_state,
        )

    def serialize_state(self) -> dict[str, Any]:
        block_sums = self.block_sums
        return {
            "blocks": [state_format1.encode_block(block) for block in block_sums.blocks],
            "ancient": block_sums.expired_sums,
            "recent": block_sums.sums_since_refit,
            "bias": self.bias,
            "counters": state_format1.encode_counters(self.counters),
            "walkers": self.walker_states,
            "book": self.method_state,
            "lowest": self.min_energy_state,
            "stage": state_format1.encode_startup(self.startup),
        }

    @property
    def is_equilibrating(self) -> bool:
        return bool(self.run_spec.equilibration_walker_count) and not self.startup.production_step

    def get_chunk_steps(self, walker_count: int) -> float:
        """Return the steps per walker in the next chunk."""
        return self.counters.chunk_steps

    def merge_samples(self, samples: Samples) -> None:
        self.counters.tally_count += 1
        self.counters.cpu_seconds += samples.cpu_seconds
        self.min_energy_state = select_min_energy_state(self.min_energy_state, samples.min_energy_state)
        if samples.step_count:
            self.block_sums.add_samples(samples, self.counters.equilibration_step)

    def begin_refit(self) -> tuple[Arrays, Arrays]:
        """Return the sums since the last refit and the time-weighted sums. Later merges modify neither."""
        recent_sums, self.block_sums.sums_since_refit = self.block_sums.sums_since_refit, {}
        return recent_sums, self.block_sums.compute_time_weighted_sums()

    def end_refit(self, bias: Arrays, weighted_sums: Arrays, walker_count: int) -> None:
        self.bias = bias
        self.counters.bias_version += 1
        self._update_schedule(weighted_sums, walker_count)

    @abstractmethod
    def _update_schedule(self, weighted_sums: Arrays, walker_count: int) -> None:
        """Update the chunk length and the assessment step after a refit."""

    def get_refit_delay_ratio(self) -> float:
        """Return the delay before the next refit, as a multiple of its cost. It grows with `stable_refit_count`."""
        return min(self.counters.stable_refit_count / 2, self.run_spec.method.max_refit_delay_ratio)

    def get_walker_bias(self) -> Arrays:
        """Return the bias without its server-only entries, whose keys start with `kept_`."""
        return drop_prefixed_keys(self.bias, "kept_")

    def adjust_chunk_seconds(self, min_seconds: float, max_seconds: float) -> tuple[float, float]:
        """Return the limits on the chunk duration, given the limits that the scheduler proposes."""
        return min_seconds, max_seconds

    @abstractmethod
    def assess_convergence(self, walker_count: int) -> ConvergenceReport: ...

    def finalize_report(self, assessment: ConvergenceReport, walker_count: int) -> ConvergenceReport:
        """Add the results that are computed only for checkpoints. Readers cannot compute them: they build no model."""
        return self._attach_minimum(assessment, self._compute_minimum())

    def _compute_minimum(self) -> Array | None:
        return (
            None
            if self.min_energy_state is None
            else self.minimize(self.run_spec.method.get_effective_model(self.bias), self.min_energy_state)
        )

    def _attach_minimum(self, assessment: ConvergenceReport, minimum: Array | None) -> ConvergenceReport:
        if minimum is None:
            return assessment
        return replace(
            assessment,
            result_tables=assessment.result_tables | {"minimum": create_minimum_table(self.run_spec.model, minimum)},
            summary={"minimum": f"{minimum[0]:.9g}"} | assessment.summary,
        )

    def count_round_trips(self) -> int:
        round_trips = self.block_sums.sum_accumulator("trips")
        return int(round_trips.min()) if round_trips is not None and len(round_trips) else 0

    @abstractmethod
    def record_history(self, assessment: ConvergenceReport) -> None: ...

    def _append_history_row(self, row: dict[str, float]) -> None:
        """Append `row`, and drop every second row when the history exceeds `_MAX_HISTORY_ROWS`."""
        self.history.append(row)
        if len(self.history) > _MAX_HISTORY_ROWS:
            self.history = self.history[::2]

    @abstractmethod
    def schedule_assessment(self, assessment: ConvergenceReport) -> None:
        """Set the step of the next assessment."""

    @abstractmethod
    def get_stop_decision(self, assessment: ConvergenceReport) -> tuple[str, str] | None:
        """Return the final state and its reason if `assessment` ends the run, and otherwise None."""
