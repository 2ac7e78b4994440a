"""Metropolis moves of one site or coordinate at a time."""

from collections.abc import Callable, Iterator

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.dynamics.base import AdaptiveComponent, Dynamics, DynamicsSettings, Target
from raysample.dynamics.continuous import ContinuousDynamics, is_nan
from raysample.dynamics.step_tuner import StepTuner, compute_step_correction
from raysample.errors import InputError
from raysample.lanes import (
    Kind,
    Local,
    PerWalker,
    Program,
    RandomStreams,
    Table,
    Value,
    declare_serial_coordinate_loops,
    evaluate_values,
    get_first_lane,
    list_ancestors,
    minimum,
    parameter,
    repeat,
    variable,
    where,
)
from raysample.models.base import DiscreteModel, SiteSelector
from raysample.space.coordinates import iterate_coordinates
from raysample.space.expressions import Quantities

_MIN_MOVES_PER_SWEEP = 16
AcceptanceRule = Callable[[Array], Array]  # maps a change in potential to its acceptance probability


def get_sweep_length(site_count: int) -> int:
    return max(site_count // 2, _MIN_MOVES_PER_SWEEP)


class MetropolisSettings(DynamicsSettings):
    def build_dynamics(self, target: Target) -> Dynamics:
        if not isinstance(target.model, DiscreteModel):
            return ContinuousMetropolis(self, target)
        return DiscreteMetropolis(self, target, target.model)


class _MetropolisTuner(StepTuner):
    def compute_scale_correction(self, attempts: Array, accepted: Array, log_scale: Array, log_step: float) -> Array:
        return 0.3 * compute_step_correction(accepted, attempts, self.target_acceptance)

    def is_stalled(self, means: Array) -> Array:
        return means < 0.01


class ContinuousMetropolis(ContinuousDynamics):
    """Displaces each coordinate in turn by a uniform random distance of at most the step size."""

    def __init__(self, settings: MetropolisSettings, target: Target) -> None:
        super().__init__(settings, target)
        size = len(self.coordinates)
        self.steps_per_sweep = size * -(-_MIN_MOVES_PER_SWEEP // size)
        initial_step, max_step = self.estimate_step_bounds([1.0] * size)
        self.tuner = _MetropolisTuner(settings.step, 5 * initial_step, 2 * max_step, 0.5, 1, target.step_variable, size)

    def record_sweeps(self, count: Value, random: RandomStreams) -> Iterator[Quantities]:
        declare_serial_coordinate_loops()
        size = len(self.coordinates)
        x, accepted_by_coordinate = PerWalker("position", size), Local(size)
        accepted_by_coordinate.fill_elements(0.0)
        for _ in repeat(count):
            quantities = self.compute_quantities(list(x))
            step, evaluate_move = self.tuner.draw_step(quantities, random), self.model.create_move_evaluator(x)
            potential, penalty = (
                Local.from_value(self.target.compute_potential(quantities)),
                Local.from_value(step.compute_penalty(quantities)),
            )
            counts = [Local.from_value(0.0) for _ in range(3)]
            for _ in repeat(self.steps_per_sweep // size):
                for coordinate in iterate_coordinates(self.coordinates):
                    i = coordinate.offset
                    radius = step.size * (self.target.get_thermal_scale() * self.tuner.get_scale(i))
                    radius = (
                        radius if coordinate.boundary == "open" else minimum(radius, coordinate.high - coordinate.low)
                    )
                    old = x[i]
                    new, _, is_valid = coordinate.apply_boundary(old + radius * random.draw_symmetric())
                    x[i] = new
                    move = evaluate_move(i, old)
                    proposed = self.target.extend_quantities(move.quantities, list(x))
                    new_potential, new_penalty = self.target.compute_potential(proposed), step.compute_penalty(proposed)
                    margin = random.draw_exponential() - (new_potential - potential.value)
                    accepted = is_valid & (new_penalty - penalty.value < margin)
                    move.commit(accepted)
                    x[i] = where(accepted, new, old)
                    potential.value = where(accepted, new_potential, potential.value)
                    penalty.value = where(accepted, new_penalty, penalty.value)
                    accepted_by_coordinate[i] += accepted
                    for counter, outcome in zip(
                        counts, (margin > 0, accepted, is_nan(proposed["energy"])), strict=True
                    ):
                        counter.value = where(outcome, counter.value + 1.0, counter.value)
            step.record_counts(self.steps_per_sweep, counts[0].value, counts[1].value, counts[2].value)
            yield self.compute_quantities(list(x))
        self.tuner.record_coordinate_sums(count * (self.steps_per_sweep // size), accepted_by_coordinate)


class _SequentialSelector(SiteSelector):
    """A scalar generator, seeded each sweep from a walker's own stream."""

    def __init__(self, site_count: int, random: RandomStreams) -> None:
        self._site_count = parameter(site_count, Kind.INT)
        self._state = Local.from_value(get_first_lane(random.draw_word()), Kind.INT, varying=False)
        self._site = Local.from_value(self.draw_index(self._site_count), Kind.INT, varying=False)

    def _advance_state(self) -> Value:
        """A linear congruential generator, of which only the high bits are random."""
        state = self._state.value = self._state.value * 747796405 + 1013904223
        return state

    def _draw_word(self) -> Value:
        state = self._advance_state()
        return (state ^ (state >> 16)) * 0x45D9F3B

    def draw_index(self, count: int | Value) -> Value:
        return ((self._draw_word() >> 9) * (count * 2.0**-23)).cast_to(Kind.INT)

    def select_next_site(self) -> Value:
        # Sequential order mixes faster than random order. Occasional skips break the cycles that a strictly sequential
        # order enters when every move is accepted.
        site = self._site.value + (((self._advance_state() >> 28) + 17) >> 4)  # by 2 if four random bits are all set
        self._site.value = site = where(site < self._site_count, site, site - self._site_count)
        return site


class _AcceptanceTable(AdaptiveComponent):
    """The acceptance probability of each jump from each energy level, computed once per bias instead of per move."""

    def __init__(
        self, target: Target, rule: AcceptanceRule, energies: Array, max_jump: int, energy: Value, potential: Value
    ) -> None:
        self._rule = rule
        self._target, self._energies, self._energy, self._potential = target, energies, energy, potential
        self._new_levels = np.arange(len(energies))[:, None] + np.arange(-max_jump, max_jump + 1)

    @classmethod
    def from_target(cls, target: Target, model: DiscreteModel, rule: AcceptanceRule) -> _AcceptanceTable | None:
        """Return a table if the potential depends only on the energy, and otherwise None."""
        if model.max_level_jump is None or not target.uses_potential_table:
            return None
        variables, traced = {name: variable() for name in model.levels}, []
        Program(lambda: traced.append(target.compute_potential(variables)))
        if {node for node in list_ancestors(traced) if node.op == "variable"} != {variables["energy"]}:
            return None
        min_energy, max_energy, spacing = model.levels["energy"]
        energies = np.linspace(min_energy, max_energy, round((max_energy - min_energy) / spacing) + 1)
        return cls(target, rule, energies, model.max_level_jump, variables["energy"], traced[0])

    def build_tables(self, bias: Arrays) -> Arrays:
        (potential,) = evaluate_values(
            [self._potential], {self._energy: self._energies}, self._target.build_tables(bias)
        )
        probabilities = self._rule(potential.take(self._new_levels, mode="clip") - potential[:, None])
        # The probabilities are stored as signed 32-bit thresholds.
        return {"chances": np.minimum(np.rint(probabilities * 2.0**32), 2.0**32 - 1).ravel() - 2.0**31}


class DiscreteMetropolis(Dynamics):
    def __init__(self, settings: DynamicsSettings, target: Target, model: DiscreteModel) -> None:
        if settings.step is not None:
            raise InputError(f"dynamics.step: a discrete model has no step; remove step={settings.step:g}")
        self.target, self.model = target, model
        self.tuner = _AcceptanceTable.from_target(target, model, self.compute_acceptance) or AdaptiveComponent()
        self.steps_per_sweep = get_sweep_length(model.site_count)

    @staticmethod
    def compute_acceptance(delta: Array) -> Array:
        return np.asarray(np.exp(-np.maximum(delta, 0.0)))

    @staticmethod
    def is_accepted(delta: Value, random: RandomStreams) -> Value:
        """Kernel code: return true with the probability `compute_acceptance(delta)`."""
        return delta < random.draw_exponential()

    def create_initial_state(self, walker_count: int, rng: np.random.Generator) -> Arrays:
        return self.model.create_initial_states(walker_count, rng)

    def record_sweeps(self, count: Value, random: RandomStreams) -> Iterator[Quantities]:
        walk = self.model.create_walk()
        potential = Local.from_value(self.target.compute_potential(walk.refresh_quantities()))
        for _ in repeat(count):
            if self.target.is_time_dependent:
                potential.value = self.target.compute_potential(walk.refresh_quantities())
            selector = _SequentialSelector(self.model.site_count, random)
            for _ in repeat(parameter(self.steps_per_sweep, Kind.INT)):
                move = walk.propose_move(selector, random)
                if isinstance(self.tuner, _AcceptanceTable) and move.transition is not None:
                    move.commit(random.draw_word() < Table("chances", kind=Kind.INT)[move.transition])
                else:
                    new_potential = self.target.compute_potential(move.quantities)
                    accepted = self.is_accepted(new_potential - potential.value, random)
                    move.commit(accepted)
                    potential.value = where(accepted, new_potential, potential.value)
            quantities = walk.refresh_quantities()
            potential.value = self.target.compute_potential(quantities)
            yield quantities
