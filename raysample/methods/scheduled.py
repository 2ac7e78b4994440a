"""Methods that follow a schedule of stages, and are therefore out of equilibrium by design."""

from abc import abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.errors import InputError
from raysample.methods.base import Method, SystemSpec
from raysample.space.expressions import Expression

ResultTables = dict[str, Arrays]  # maps each export name to its columns; the first is the main result


class RunProgress(NamedTuple):
    step_count: int
    elapsed_seconds: float  # constant in a deterministic run
    walker_count: int


class ScheduleStep(NamedTuple):
    """The stage and the length limits of the next chunk."""

    stage: int
    max_chunk_steps: float  # steps per walker
    max_seconds: float = np.inf  # the duration limit of the chunk


@dataclass(frozen=True)
class MethodStatus:
    """The metrics, failed checks and results of a scheduled run."""

    metrics: dict[str, float]  # the current stage's metrics; empty until it has enough samples
    failed_checks: list[str]
    result_tables: ResultTables
    summary: dict[str, str] = field(default_factory=dict)  # additional lines of the status output
    progress: float | None = None  # the completed fraction of the schedule, if its length is known
    min_energy_state: Array | None = None  # an energy followed by its state, if the method minimizes states itself


class ScheduledMethod(Method):
    """The bias is a stage index, and each chunk runs entirely in one stage.

    The server stores the method's `state`: arrays that `accumulate_chunk` and `advance_schedule` modify in place.
    """

    is_synchronous = True
    stage_column: str  # the name of the metric that identifies a stage

    def __init__(self, system_spec: SystemSpec, reserved_columns: Collection[str]) -> None:
        """There is no grid, so CVs are averaged like observables."""
        self.model = system_spec.model
        self.observables: dict[str, Expression] = {cv.axis.name: cv.formula for cv in system_spec.variables}
        self.observables |= system_spec.observables
        if "energy" in self.observables and self.observables["energy"].name == "energy":
            del self.observables["energy"]
        reserved_names = {
            "steps",
            "seconds",
            "error",
            "coverage",
            "drift",
            "progress",
            "lowest_energy",
            *reserved_columns,
        }
        for name in self.observables:
            if {name, name.removesuffix("_error")} & reserved_names:
                raise InputError(f"the name {name!r} is taken by a column of the history; rename that CV or observable")

    def create_initial_bias(self) -> Arrays:
        return {"stage": np.zeros(1, int)}

    def reduce_sums(self, sums: Arrays, bias: Arrays) -> Arrays:
        return {"stage": bias["stage"].copy()}

    @abstractmethod
    def create_method_state(self, group_count: int) -> Arrays: ...

    @abstractmethod
    def accumulate_chunk(self, state: Arrays, sums: Array, accumulator: Arrays) -> None:
        """Add one chunk to `state`. `sums` is (group, row, column), and `accumulator` has the stage index."""

    @abstractmethod
    def advance_schedule(self, state: Arrays, progress: RunProgress) -> tuple[ScheduleStep, dict[str, float]]:
        """Return the next schedule step, and the metrics of the completed stage if the stage changes."""

    @abstractmethod
    def get_stop_decision(self, state: Arrays, progress: RunProgress) -> tuple[str, str] | None:
        """Return the final run state and the reason if the run must stop now, otherwise None."""

    @abstractmethod
    def compute_status(self, state: Arrays, progress: RunProgress) -> MethodStatus: ...

    def compute_checkpoint_status(
        self, state: Arrays, progress: RunProgress, walker_states: Iterable[Arrays], min_state: Array | None
    ) -> MethodStatus:
        """Return the status with the checkpoint-only results. `walker_states` has one entry per actor."""
        return self.compute_status(state, progress)
