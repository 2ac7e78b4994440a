"""Simulated annealing at the cooling rate of linear response (Munakata and Oyama, eq. 26), fitted to a budget."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field

from raysample.arrays import Array, Arrays
from raysample.errors import InputError
from raysample.lanes import RandomStreams, Table, Value
from raysample.methods.anneal.fluctuations import Fluctuations
from raysample.methods.anneal.schedules import (
    ReferenceThermo,
    advance_position,
    compute_dwell_times,
    create_temperatures,
    read_thermo,
)
from raysample.methods.base import MethodSettings, SystemSpec
from raysample.methods.minimum import select_min_energy_state
from raysample.methods.scheduled import MethodStatus, RunProgress, ScheduledMethod, ScheduleStep
from raysample.models.base import DiscreteModel
from raysample.space.expressions import Quantities
from raysample.space.settings import Integer, Positive
from raysample.statistics.estimate import compute_jackknife_error

_SCHEDULES = "response", "linear", "geometric"
_COLUMNS = "temperature", "energy", "heat_capacity", "diffusion", "cooling_rate"
_DEFAULT_TEMPERATURE_RATIO = 100.0  # the initial temperature divided by the final temperature
_DEFAULT_STEPS_PER_SITE = 20_000
_COOLING_START, _COOLING_END = 0.03, 0.97  # the budget fractions between which the temperature decreases
_CHUNK_COUNT, _WARMUP_CHUNK_COUNT = 200, 600  # per complete budget; the step size is tuned after each chunk
_MIN_CHUNK_SECONDS = 0.002
# A discrete model's last stage runs at this multiple of the final temperature, so that walkers end in local minima.
_QUENCH_FACTOR = 1e-3
_MAX_MINIMIZED_VALUES, _MIN_MINIMIZED_STATES = 2**14, 64
_BASIN_TOLERANCE, _ROUNDING_ERROR = 1e-4, 2e-6  # relative to the initial temperature, and to the energy


def _validate_schedule(name: str) -> str:
    if name not in _SCHEDULES and not name.lower().endswith((".csv", ".tsv", ".txt")):
        raise ValueError(
            f"{name!r} is not {', '.join(_SCHEDULES)} or a .csv file. To follow an entropic run, name the file that "
            "`raysample export RUN thermo --output thermo.csv` writes"
        )
    return name


class AnnealSettings(MethodSettings):
    uses_error_target = False

    schedule: Annotated[str, AfterValidator(_validate_schedule)] = "response"
    final_temperature: Positive | None = None
    steps: Annotated[Integer, Field(ge=1)] | None = None
    preserve_isomer: bool = True

    def get_input_files(self) -> list[str]:
        return [] if self.schedule in _SCHEDULES else [self.schedule]

    def build_method(self, system_spec: SystemSpec) -> Anneal:
        return Anneal(self, system_spec)


class Anneal(ScheduledMethod):
    """Stage 0 equilibrates the walkers. Each later stage has one temperature; the last runs until the budget ends.

    The method `state` has each stage's "sums", squared deviations ("spread") and "relaxation" time; the fractional
    index into the temperatures ("position"); and the budget usage at the start of this cooling ("began") and at the
    last schedule update ("steered").
    """

    row_count = 1
    stage_column = "temperature"
    initial_chunk_steps = 1
    uses_potential_table = False

    def __init__(self, settings: AnnealSettings, system_spec: SystemSpec) -> None:
        super().__init__(system_spec, [*_COLUMNS, "best_share"])
        self.is_discrete = isinstance(self.model, DiscreteModel)
        self.fluctuations = Fluctuations(self.observables, self.is_discrete)
        self.columns = self.fluctuations.columns
        self.temperature, self.schedule = system_spec.require_temperature("anneal"), settings.schedule
        self._preserves_isomer = settings.preserve_isomer
        initial = self.temperature / system_spec.boltzmann
        final = settings.final_temperature or initial / _DEFAULT_TEMPERATURE_RATIO
        if final >= initial:
            raise InputError(f"method.final_temperature must be below dynamics.temperature, {initial:g}")
        temperatures = create_temperatures(initial, final)
        # Both `display_temperatures` (config units) and `stage_temperatures` (kT) have one entry per stage.
        self.display_temperatures = np.r_[
            initial, temperatures[:-1], final * (_QUENCH_FACTOR if self.is_discrete else 1)
        ]
        self.cooling_temperatures, self.stage_temperatures = (
            temperatures * system_spec.boltzmann,
            self.display_temperatures * system_spec.boltzmann,
        )
        self.reference_thermo = ReferenceThermo(*np.full((2, len(self.cooling_temperatures)), np.nan))
        for path in settings.get_input_files():
            self.reference_thermo = read_thermo(system_spec.files[path], path, temperatures)
        self.budget = self._compute_budget(settings, system_spec)
        labels = {"response": "at the rate of linear response", "linear": "linearly", "geometric": "geometrically"}
        self.description = (
            f"annealing from {initial:g} to {final:g}, {labels.get(self.schedule, f'following {self.schedule}')}"
        )

    def _compute_budget(self, settings: AnnealSettings, system_spec: SystemSpec) -> Array:
        """Return the limits on the total steps, the seconds, and the steps per walker."""
        steps, seconds, is_deterministic = system_spec.budget
        if settings.steps or not (steps or seconds):
            site_count = self.model.site_count if isinstance(self.model, DiscreteModel) else len(self.model.labels)
            walker_steps = settings.steps or _DEFAULT_STEPS_PER_SITE * max(site_count, 16)
            self.stop_condition = f"{walker_steps:g} steps of each walker"
            return np.array([np.inf, np.inf, walker_steps])
        if is_deterministic and not steps:
            raise InputError("a deterministic cooling cannot use stop.seconds; give stop.steps or method.steps")
        return np.array([steps or np.inf, seconds or np.inf, np.inf])

    # Kernel code

    def build_tables(self, bias: Arrays) -> Arrays:
        temperature = self.stage_temperatures[bias["stage"]]
        return bias | {"coldness": 1 / temperature, "thermal_scale": np.sqrt(temperature / self.temperature)}

    def compute_potential(self, quantities: Quantities) -> Value:
        barrier = self.model.compute_isomer_barrier(quantities) if self._preserves_isomer else 0.0
        return Table("coldness")[0] * quantities["energy"] + barrier  # type: ignore[no-any-return]

    def get_thermal_scale(self) -> Value:
        return Table("thermal_scale")[0]

    def create_walker_state(self, walker_count: int) -> Arrays:
        return self.fluctuations.create_walker_state(walker_count)

    def get_sum_row_counts(self) -> dict[str, int]:
        return self.fluctuations.get_sum_row_counts()

    def tally_sweeps(self, sweeps: Iterator[Quantities], group: Value, random: RandomStreams) -> None:
        self.fluctuations.tally_sweeps(sweeps, group)

    def reduce_sums(self, sums: Arrays, bias: Arrays) -> Arrays:
        return super().reduce_sums(sums, bias) | {"spread": self.fluctuations.compute_squared_deviations(sums)}

    # Server code

    def create_method_state(self, group_count: int) -> Arrays:
        stage_count = len(self.stage_temperatures)
        return {
            "sums": np.zeros((stage_count, group_count, len(self.columns))),
            "spread": np.zeros((stage_count, 3)),
            "relaxation": np.full(stage_count, np.nan),
            "stage": np.zeros(1, int),
            "position": np.zeros(1),
            "began": np.zeros(3),
            "steered": np.zeros(3),
            "budget": self.budget.copy(),
        }

    def accumulate_chunk(self, state: Arrays, sums: Array, accumulator: Arrays) -> None:
        # A later stage predates a restart of the cooling.
        if 0 < (stage := accumulator["stage"][0]) <= state["stage"][0]:
            state["sums"][stage] += sums[:, 0]
            state["spread"][stage] += accumulator["spread"]
            conditions = self.cooling_temperatures[stage - 1], self.reference_thermo.heat_capacity[stage - 1]
            sums, deviations = state["sums"][stage], state["spread"][stage]
            state["relaxation"][stage] = self.fluctuations.compute_relaxation_time(sums, deviations, *conditions)

    def _compute_usage(self, state: Arrays, progress: RunProgress) -> Array:
        steps, _, walker_steps = state["steered"]
        return np.array(
            [
                progress.step_count,
                progress.elapsed_seconds,
                walker_steps + (progress.step_count - steps) / progress.walker_count,
            ]
        )

    def _compute_spent_fraction(self, state: Arrays, usage: Array) -> float:
        """Return the fraction of the current cooling's budget that `usage` has consumed."""
        return float(((usage - state["began"]) / np.maximum(self.budget - state["began"], 1e-300)).max())

    def _compute_dwell_times(self, state: Arrays) -> Array:
        if self.schedule in ("linear", "geometric"):
            return -np.diff(
                self.cooling_temperatures if self.schedule == "linear" else np.log(self.cooling_temperatures)
            )
        reference = 1 / self.reference_thermo.cooling_rate
        return compute_dwell_times(
            self.cooling_temperatures, np.where(np.isnan(reference), state["relaxation"][1:], reference)
        )

    def advance_schedule(self, state: Arrays, progress: RunProgress) -> tuple[ScheduleStep, dict[str, float]]:
        usage, previous_stage = self._compute_usage(state, progress), int(state["stage"][0])
        if (
            previous_stage == len(self.cooling_temperatures)
            and (state["budget"] != self.budget).any()
            and self._compute_spent_fraction(state, usage) < _COOLING_END
        ):
            # Restart the cooling.
            state |= self.create_method_state(state["sums"].shape[1]) | {"began": usage, "steered": usage}
            previous_stage = 0
        last_spent, spent = (
            max(self._compute_spent_fraction(state, state["steered"]), _COOLING_START),
            self._compute_spent_fraction(state, usage),
        )
        if spent > last_spent:
            fraction = (spent - last_spent) / (_COOLING_END - last_spent) if spent < _COOLING_END else 1.0
            state["position"][0] = advance_position(state["position"][0], fraction, self._compute_dwell_times(state))
            state["stage"][0] = 1 + int(state["position"][0])
        state["steered"], state["budget"], stage = (usage, self.budget.copy(), int(state["stage"][0]))
        steps, seconds, walker_steps = (self.budget - state["began"]) / (_CHUNK_COUNT if stage else _WARMUP_CHUNK_COUNT)
        schedule_step = ScheduleStep(
            stage, min(steps / progress.walker_count, walker_steps), max(seconds, _MIN_CHUNK_SECONDS)
        )
        return schedule_step, self._compute_stage_metrics(state, previous_stage) if stage != previous_stage else {}

    def _compute_thermo(self, state: Arrays, stages: Array, use_jackknife: bool) -> Arrays:
        sums, deviations = state["sums"][stages], state["spread"][stages]
        columns = self.fluctuations.compute_thermo_columns(
            sums, deviations, self.stage_temperatures[stages], use_jackknife
        )
        is_quenched = self.is_discrete & (stages == len(self.cooling_temperatures))  # a quench has no fluctuations
        return columns | {name: np.where(is_quenched, np.nan, columns[name]) for name in _COLUMNS[2:]}

    def _compute_stage_metrics(self, state: Arrays, stage: int) -> dict[str, float]:
        if not state["spread"][stage, 0]:
            return {}
        columns = self._compute_thermo(state, np.array([stage]), use_jackknife=False)
        return {"temperature": float(self.display_temperatures[stage])} | {
            name: value.item() for name, value in columns.items()
        }

    def get_stop_decision(self, state: Arrays, progress: RunProgress) -> tuple[str, str] | None:
        is_complete = (
            self.stop_condition and self._compute_spent_fraction(state, self._compute_usage(state, progress)) >= 1
        )
        return ("budget", f"the cooling of {self.stop_condition} is complete") if is_complete else None

    def compute_status(self, state: Arrays, progress: RunProgress) -> MethodStatus:
        stage, spent = (
            int(state["stage"][0]),
            self._compute_spent_fraction(state, self._compute_usage(state, progress)),
        )
        thermo: Arrays = {}
        if len(stages := np.flatnonzero(state["spread"][:, 0])[::-1]):
            counts = state["sums"][..., self.columns.index("count")].sum(0)
            thermo["temperature"] = self.display_temperatures[stages]
            for name, values in self._compute_thermo(state, stages, use_jackknife=True).items():
                thermo |= {name: values[0], f"{name}_error": compute_jackknife_error(values, counts / counts.sum())}
        failed_check = f"the cooling has come only as far as the temperature {self.display_temperatures[stage]:.3g}"
        return MethodStatus(
            self._compute_stage_metrics(state, stage),
            [failed_check] * (stage < len(self.cooling_temperatures)),
            {"thermo": thermo} if thermo else {},
            progress=min(spent, 1.0),
        )

    def compute_checkpoint_status(
        self, state: Arrays, progress: RunProgress, walker_states: Iterable[Arrays], min_state: Array | None
    ) -> MethodStatus:
        status, actor_states = self.compute_status(state, progress), list(walker_states)
        if (status.progress or 0.0) < _COOLING_END or min_state is None or not actor_states:
            return status
        final_indices, energies = self.fluctuations.get_final_energies(actor_states)
        if not self.is_discrete:
            states = np.concatenate([actor["position"] for actor in actor_states])[final_indices]
            max_state_count = max(_MAX_MINIMIZED_VALUES // states.shape[1], _MIN_MINIMIZED_STATES)
            minima = self.model.minimize_energy(states[:: -(-len(states) // max_state_count)])
            energies, min_state = minima[:, 0], select_min_energy_state(min_state, minima[minima[:, 0].argmin()])
        assert min_state is not None
        is_best = energies <= min_state[0] + _BASIN_TOLERANCE * self.temperature + _ROUNDING_ERROR * abs(min_state[0])
        summary = f"{is_best.sum()} of {len(is_best)} walkers ended in the best basin"
        return replace(
            status,
            metrics=status.metrics | {"best_share": float(is_best.mean())},
            failed_checks=status.failed_checks
            + [f"{summary}, so a lower basin may exist; increase the budget"] * int(is_best.sum() < 2),
            summary={"best share": f"{is_best.mean():.1%}: {summary}"},
            min_energy_state=min_state,
        )
