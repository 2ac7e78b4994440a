"""Hebbian adaptation of a network's fields or couplings toward patterns (Munakata and Oyama, eqs. 34 to 40)."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from raysample.arrays import Array, Arrays
from raysample.dynamics.metropolis import get_sweep_length
from raysample.errors import InputError
from raysample.formats.patterns import read_patterns
from raysample.lanes import (
    Kind,
    Local,
    Operand,
    PerWalker,
    RandomStreams,
    Sums,
    Table,
    Value,
    get_first_lane,
    parameter,
    repeat,
    when,
    where,
)
from raysample.methods.base import MethodSettings, SystemSpec
from raysample.methods.scheduled import MethodStatus, RunProgress, ScheduledMethod, ScheduleStep
from raysample.models.lattice.hopfield import NETWORK, Hopfield, HopfieldWalk
from raysample.space.expressions import Quantities
from raysample.space.settings import Integer, Number, Positive

_COLUMNS = "lesson", "strength", "overlap", "lowest_overlap", "probability", "energy"
_DEFAULT_RATE = 0.05  # kT added per lesson to the field on each spin of a pattern
_STEPS_PER_LESSON = 4e6  # determines the default trial counts per pattern, subject to these minima:
_MIN_TRIAL_COUNT, _MIN_FINAL_TRIAL_COUNT = 8, 64
_ERROR_MARGIN = 2.0  # standard errors by which every overlap must exceed the target
_CUE, _REMAINING_SWEEPS, _LESSON = range(3)  # columns of the per-walker "trial" buffer
_COUNT, _OVERLAP, _SQUARE, _EXACT, _ENERGY, _OBSERVED = range(6)  # columns of the "grouped" sums


class HebbianSettings(MethodSettings):
    uses_error_target = False

    patterns: str | None = None
    rule: Literal["couplings", "fields", "recall"] = "couplings"
    rate: Positive | None = None
    target: Annotated[Number, Field(gt=0, le=1)] = 0.95
    noise: Annotated[Number, Field(ge=0, le=0.5)] = 0.15
    updates: Annotated[Integer, Field(ge=1, le=10**6)] = 20
    trials: Annotated[Integer, Field(ge=2)] | None = None
    lessons: Annotated[Integer, Field(ge=1)] = 200

    def get_input_files(self) -> list[str]:
        return [self.patterns] if self.patterns else []

    def build_method(self, system_spec: SystemSpec) -> Hebbian:
        model = system_spec.model
        if not isinstance(model, Hopfield):
            raise InputError("method.kind: 'hebbian' adapts the model 'hopfield' only; set model.kind = 'hopfield'")
        if not (self.patterns or model.stored_pattern_count):
            raise InputError("method.patterns is missing: name a file with one pattern to a line, as in '1 -1 -1 1'")
        patterns = read_patterns(system_spec.files[self.patterns], self.patterns) if self.patterns else model.patterns
        if patterns.shape[1] != model.site_count:
            raise InputError(
                f"the patterns in {self.patterns} have {patterns.shape[1]} spins, but the model has {model.site_count}"
            )
        return Hebbian(self, system_spec, model, patterns)


class Hebbian(ScheduledMethod):
    """The stage index is the number of completed lessons. A trial starts from a corrupted pattern and gives one sample.

    Trials are independent, so their sums give the errors. `state` has the sums of the current and the previous lesson.
    """

    is_time_dependent = True
    stage_column = "lesson"

    def __init__(self, settings: HebbianSettings, system_spec: SystemSpec, model: Hopfield, patterns: Array) -> None:
        super().__init__(system_spec, _COLUMNS)
        self.settings, self.initial_model, self.patterns, self.row_count = (settings, model, patterns, len(patterns))
        self.columns = ["count", "overlap", "square", "exact", "energy"]
        self.columns += [f"mean of {name}" for name in self.observables]
        self.temperature, is_recall = system_spec.require_temperature("hebbian"), settings.rule == "recall"
        field_per_rate = 1 if settings.rule == "fields" else model.site_count
        self.rate = settings.rate or _DEFAULT_RATE * self.temperature / field_per_rate
        self.max_lesson_count = 0 if is_recall else settings.lessons
        self.model = replace(self.get_effective_model(self.create_initial_bias()), is_adaptive=True)
        self.steps_per_sweep = get_sweep_length(model.site_count)
        self.sweeps_per_trial = math.ceil(settings.updates * model.site_count / self.steps_per_sweep)
        default_trial_count = int(_STEPS_PER_LESSON / (self.sweeps_per_trial * self.steps_per_sweep * self.row_count))
        self.final_trial_count = settings.trials or max(default_trial_count, _MIN_FINAL_TRIAL_COUNT)
        self.min_trial_count = settings.trials or max(default_trial_count, _MIN_TRIAL_COUNT)
        self.initial_chunk_steps = (self.sweeps_per_trial + 1) * self.steps_per_sweep
        pattern_text = f"{self.row_count} pattern{'s' * (self.row_count > 1)}"
        self.description = (
            f"recall of {pattern_text} from {settings.noise:.0%} noise"
            if is_recall
            else f"Hebbian adaptation of the {settings.rule} toward {pattern_text}, at the rate {self.rate:g}"
        )
        self.stop_condition = (
            f"{self.final_trial_count} trials of each pattern"
            if is_recall
            else f"an overlap of {settings.target:g} with every pattern or {self.max_lesson_count} lessons"
        )

    def get_effective_model(self, bias: Arrays) -> Hopfield:
        initial_model, strength = self.initial_model, self.rate * int(bias["stage"][0])
        if self.settings.rule != "couplings":  # eq. (36)
            return replace(initial_model, fields=initial_model.fields + strength * self.patterns.sum(0))
        weights = np.append(initial_model.weights, np.full(self.row_count, strength))  # eq. (40)
        return replace(initial_model, patterns=np.vstack([initial_model.patterns, self.patterns]), weights=weights)

    # Kernel code

    def build_tables(self, bias: Arrays) -> Arrays:
        return bias | self.get_effective_model(bias).create_tables()

    def compute_potential(self, quantities: Quantities) -> Value:
        return parameter(1 / self.temperature) * quantities["energy"]  # type: ignore[no-any-return]

    def create_walker_state(self, walker_count: int) -> Arrays:
        return {
            "trial": np.c_[
                np.arange(walker_count) * self.row_count // walker_count,
                np.zeros(walker_count, int),
                np.full(walker_count, -1),
            ]
        }

    def tally_sweeps(self, sweeps: Iterator[Quantities], group: Value, random: RandomStreams) -> None:
        trial, lesson = PerWalker("trial", 3, Kind.INT), Table("stage", kind=Kind.INT)[0]
        patterns, pattern_count = Table.from_array(self.patterns.T.ravel()), parameter(self.row_count, Kind.INT)
        for quantities in sweeps:
            network: HopfieldWalk = quantities[NETWORK]
            trial[_REMAINING_SWEEPS] -= 1
            is_current = trial[_LESSON] == lesson  # a trial that started in another lesson is discarded
            with when(get_first_lane((trial[_REMAINING_SWEEPS] == 0) | ~is_current)):
                dot_product = Local.from_value(0.0)
                for site in repeat(network.site_count):
                    dot_product.value += patterns[site * pattern_count + trial[_CUE]] * network.spins[site]
                overlap = dot_product.value / network.site_count
                observed = [observable(quantities) for observable in self.observables.values()]
                is_exact = dot_product.value == network.site_count
                terms: list[Operand] = [1.0, overlap, overlap**2, is_exact, quantities["energy"], *observed]
                row = where(is_current & (group >= 0), 1 + group * pattern_count + trial[_CUE], 0)
                Sums("grouped", len(terms)).add_terms(row, terms)
                trial[_CUE] = where(trial[_CUE] + 1 < pattern_count, trial[_CUE] + 1, 0)
                trial[_REMAINING_SWEEPS], trial[_LESSON] = parameter(self.sweeps_per_trial, Kind.INT), lesson
                for site in network.iterate_spin_updates():
                    spin = patterns[site * pattern_count + trial[_CUE]]
                    network.spins[site] = where(random.draw_uniform() < parameter(self.settings.noise), -spin, spin)

    # Server code

    def create_method_state(self, group_count: int) -> Arrays:
        sums, previous_sums = np.zeros((2, self.row_count, len(self.columns)))
        return {"sums": sums, "last": previous_sums, "stage": np.zeros(1, int)}

    def _has_final_trial_count(self, state: Arrays) -> bool:
        return bool(state["sums"][:, _COUNT].min() >= self.final_trial_count)

    def accumulate_chunk(self, state: Arrays, sums: Array, accumulator: Arrays) -> None:
        if accumulator["stage"] == state["stage"] and not self._has_final_trial_count(state):
            state["sums"] += sums.sum(0)

    def _compute_overlaps(self, state: Arrays) -> Arrays:
        trial_counts = state["sums"][:, _COUNT]
        with np.errstate(divide="ignore", invalid="ignore"):
            _, overlap, mean_square, recall_probability = (state["sums"][:, :_ENERGY] / trial_counts[:, None]).T
            return {
                "pattern": np.arange(self.row_count),
                "overlap": overlap,
                "overlap_error": np.sqrt(np.maximum(mean_square - overlap**2, 0.0) / (trial_counts - 1)),
                "probability": recall_probability,
                "probability_error": np.sqrt(recall_probability * (1 - recall_probability) / (trial_counts - 1)),
                "trials": trial_counts.astype(np.int64),
            }

    def _describe_failed_check(self, state: Arrays) -> str | None:
        overlaps = self._compute_overlaps(state)
        is_failing = ~(overlaps["overlap"] - _ERROR_MARGIN * overlaps["overlap_error"] >= self.settings.target - 1e-6)
        if not is_failing.any():
            return None
        min_index = overlaps["overlap"].argmin()
        return (
            f"the overlap is not above {self.settings.target:g} for {is_failing.sum()} of {self.row_count} patterns; "
            f"the lowest is {overlaps['overlap'][min_index]:.3f}, for pattern {min_index}"
        )

    def _compute_stage_metrics(self, state: Arrays) -> dict[str, float]:
        sums, lesson, overlaps = (state["sums"], int(state["stage"][0]), self._compute_overlaps(state))
        if sums[:, _COUNT].min() < 2:
            return {}
        means = (sums / sums[:, :1]).mean(0).tolist()
        return {
            "error": float(np.sqrt(np.mean(overlaps["overlap_error"] ** 2))),
            "lesson": lesson,
            "strength": lesson * self.rate,
            "overlap": means[_OVERLAP],
            "overlap_error": float(np.linalg.norm(overlaps["overlap_error"])) / self.row_count,
            "lowest_overlap": float(overlaps["overlap"].min()),
            "probability": means[_EXACT],
            "probability_error": float(np.linalg.norm(overlaps["probability_error"])) / self.row_count,
        } | dict(zip(["energy", *self.observables], means[_ENERGY:], strict=True))

    def advance_schedule(self, state: Arrays, progress: RunProgress) -> tuple[ScheduleStep, dict[str, float]]:
        metrics: dict[str, float] = {}
        target_count, sums = self.min_trial_count, state["sums"]
        if (
            sums[:, _COUNT].min() >= target_count
            and self._describe_failed_check(state)
            and state["stage"][0] < self.max_lesson_count
        ):
            metrics, state["last"] = self._compute_stage_metrics(state), sums.copy()
            sums[:], state["stage"][0] = 0.0, state["stage"][0] + 1
        elif sums[:, _COUNT].min() >= target_count:  # this lesson may be the last, so run more trials
            target_count = self.final_trial_count
        round_count = math.ceil(max(target_count - sums[:, _COUNT].min(), 1) * self.row_count / progress.walker_count)
        return ScheduleStep(
            int(state["stage"][0]), (round_count * self.sweeps_per_trial + 1) * self.steps_per_sweep
        ), metrics

    def get_stop_decision(self, state: Arrays, progress: RunProgress) -> tuple[str, str] | None:
        if not self._has_final_trial_count(state):
            return None
        if not self._describe_failed_check(state):
            return "converged", f"the overlap with every pattern reached {self.settings.target:g}"
        reason = (
            f"all {self.max_lesson_count} lessons are complete"
            if self.max_lesson_count
            else "all trials of every pattern are complete"
        )
        return ("budget", reason) if state["stage"][0] == self.max_lesson_count else None

    def compute_status(self, state: Arrays, progress: RunProgress) -> MethodStatus:
        metrics, lesson = self._compute_stage_metrics(state), int(state["stage"][0])
        result_tables = {"overlaps": self._compute_overlaps(state if metrics else {"sums": state["last"]})}
        if not metrics:
            return MethodStatus({}, [f"lesson {lesson} has fewer than 2 trials of at least one pattern"], result_tables)
        failed_check = self._describe_failed_check(state)
        summary = {"overlap": f"{metrics['overlap']:.3f}" + f", after {lesson} lessons" * bool(self.max_lesson_count)}
        return MethodStatus(metrics, [failed_check] if failed_check else [], result_tables, summary)

    def compute_checkpoint_status(
        self, state: Arrays, progress: RunProgress, walker_states: Iterable[Arrays], min_state: Array | None
    ) -> MethodStatus:
        status, adapted_model = self.compute_status(state, progress), self.get_effective_model(state)
        first, second = (sites.astype(np.int16) for sites in np.triu_indices(adapted_model.site_count, 1))
        network_tables = {
            "couplings": {"i": first, "j": second, "coupling": adapted_model.compute_coupling_matrix()[first, second]},
            "fields": {"site": np.arange(adapted_model.site_count), "field": adapted_model.fields},
        }
        return replace(status, result_tables=status.result_tables | network_tables)
