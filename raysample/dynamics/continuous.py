"""Base classes of the dynamics over real coordinates."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.dynamics.base import Dynamics, DynamicsSettings, Target
from raysample.dynamics.step_tuner import StepTuner, SweepStep
from raysample.errors import InputError
from raysample.lanes import (
    Kind,
    Local,
    PerWalker,
    RandomStreams,
    Value,
    clip,
    declare_serial_coordinate_loops,
    each,
    gradient,
    parameter,
    repeat,
    where,
)
from raysample.models.base import ContinuousModel
from raysample.models.molecule import Molecule
from raysample.space.coordinates import KernelCoordinate, iterate_coordinates
from raysample.space.expressions import Quantities
from raysample.space.settings import Positive

_STEPS_PER_SWEEP = 16
_UNBOUNDED_SPAN = 1e6  # substitutes for the span of an unbounded coordinate
_MIN_CROSSING_STEPS = 8
_MAX_WORK = 100.0  # kT of work
_MAX_SQUARED_DELTA = 10.0
QuantitiesCallback = Callable[[Quantities], None]


class FrictionSettings(DynamicsSettings):
    friction: Positive | None = None


class ContinuousDynamics(Dynamics):
    tuner: StepTuner

    def __init__(self, settings: DynamicsSettings, target: Target) -> None:
        if not isinstance(target.model, ContinuousModel):
            raise InputError(f"dynamics.kind: {settings.kind!r} needs continuous coordinates; use 'metropolis'")
        if isinstance(target.model, Molecule):
            raise InputError(f"dynamics.kind: a molecule takes 'langevin', not {settings.kind!r}")
        self.target, self.model = target, target.model
        self.coordinates = (*self.model.coordinates, *target.extra_coordinates.values())

    def estimate_step_bounds(self, speeds: Sequence[float]) -> tuple[float, float]:
        """Return an initial step size and the maximum useful one, for coordinates that move at `speeds`."""
        pairs = list(zip((coordinate.span for coordinate in self.coordinates), speeds, strict=True))
        initial_step = min((0.02 * span if math.isfinite(span) else 0.1) / speed for span, speed in pairs)
        return initial_step, max(min(span / 2, _UNBOUNDED_SPAN) / speed for span, speed in pairs)

    def create_initial_state(self, walker_count: int, rng: np.random.Generator) -> Arrays:
        positions = self.model.create_initial_states(walker_count, rng)
        return {"position": np.column_stack([positions, *self.target.initialize_extra_coordinates(positions)])}

    def compute_quantities(self, x: Sequence[Value]) -> Quantities:
        return self.target.extend_quantities(self.model.compute_quantities(x[: len(self.model.coordinates)]), x)


class PhasePoint:
    """A walker inside a kernel. Velocities are in units of each coordinate's thermal speed."""

    def __init__(self, size: int) -> None:
        self.position, self.velocity = PerWalker("position", size), PerWalker("velocity", size)
        self.gradient = Local(size)  # of the potential
        # Since the last Metropolis test:
        self.work = Local()  # added to the change in potential in the test
        self.is_valid = Local(kind=Kind.BOOL)
        self.reversal_count = Local()  # steps on which the walker changed direction

    def move_coordinate(self, coordinate: KernelCoordinate, distance: Value, velocity: Value) -> None:
        """Move `coordinate` by `distance`, and set its velocity to `velocity`, negated if a boundary reflects it."""
        moved = coordinate.apply_boundary(self.position[coordinate.offset] + distance)
        self.is_valid.value &= moved.is_valid
        self.position[coordinate.offset], self.velocity[coordinate.offset] = (
            moved.position,
            where(moved.is_reflected, -velocity, velocity),
        )


@dataclass(frozen=True)
class _KineticTuner(StepTuner):
    """Equalises the change in potential per step across the coordinates, which is equivalent to tuning the masses."""

    log_crossing_times: Array | float = np.inf  # ln of the step that takes each coordinate across its span

    def compute_scale_correction(self, attempts: Array, sums: Array, log_scale: Array, log_step: float) -> Array:
        log_delta = 0.5 * np.log(sums / attempts + 1e-12)
        max_correction = self.log_crossing_times - math.log(_MIN_CROSSING_STEPS) - log_step - log_scale
        return np.asarray(np.clip(np.minimum(0.5 * (log_delta.max() - log_delta), max_correction), -0.5, 1.0))

    def is_stalled(self, means: Array) -> Array:
        return means > 0.95 * _MAX_SQUARED_DELTA


class KineticDynamics(ContinuousDynamics):
    """A reversible integrator, made exact by a Metropolis test every few steps. A rejection reverses the velocity."""

    steps_per_sweep = _STEPS_PER_SWEEP
    steps_per_test = 4
    is_gradient_cached = True  # whether a step ends by evaluating the gradient that the next one starts from

    def __init__(
        self,
        settings: FrictionSettings,
        target: Target,
        target_acceptance: float,
        error_order: float,
        jitter: bool = False,
    ) -> None:
        super().__init__(settings, target)
        self.friction = settings.friction
        speeds = [math.sqrt(target.temperature / coordinate.mass) for coordinate in self.coordinates]
        log_times = np.log(
            [coordinate.span / speed for coordinate, speed in zip(self.coordinates, speeds, strict=True)]
        )
        fixed_step, step_variable = self.get_fixed_step(settings), target.step_variable
        self.tuner = _KineticTuner(
            fixed_step,
            *self.estimate_step_bounds(speeds),
            target_acceptance,
            error_order,
            step_variable,
            len(speeds),
            jitter,
            log_times,
        )

    def get_fixed_step(self, settings: FrictionSettings) -> float | None:
        return settings.step

    def create_initial_state(self, walker_count: int, rng: np.random.Generator) -> Arrays:
        return super().create_initial_state(walker_count, rng) | {
            "velocity": rng.normal(size=(walker_count, len(self.coordinates)))
        }

    def compute_damping(self, step: Value, default: float) -> Value:
        """Return the friction times `step`, or `default` if no friction is set."""
        return parameter(default) if self.friction is None else parameter(self.friction) * step

    def compute_step_length(self, step: Value, coordinate: KernelCoordinate) -> Value:
        """Return the distance that `coordinate` moves in `step` at its thermal speed."""
        root_temperature = parameter(math.sqrt(self.target.temperature)) * self.target.get_thermal_scale()
        return step * (root_temperature * coordinate.inverse_sqrt_mass * self.tuner.get_scale(coordinate.offset))

    def update_gradient(self, walker: PhasePoint) -> Quantities:
        """Update `walker.gradient`, and return the quantities at the walker's position."""
        x = list(walker.position)
        quantities = self.compute_quantities(x)
        for index, derivative in enumerate(gradient(self.target.compute_potential(quantities), x)):
            walker.gradient[index] = derivative
        return quantities

    def refresh_velocities(self, walker: PhasePoint, step: Value, random: RandomStreams) -> None:
        """Resample the velocities at the start of a sweep."""

    @abstractmethod
    def integrate_step(
        self, walker: PhasePoint, step: Value, random: RandomStreams, on_step: QuantitiesCallback
    ) -> None:
        """Integrate one step. If `is_gradient_cached`, pass the quantities at its end to `on_step`."""

    def record_sweeps(self, count: Value, random: RandomStreams) -> Iterator[Quantities]:
        declare_serial_coordinate_loops()
        walker = PhasePoint(len(self.coordinates))
        potential = Local()
        if not self.target.is_time_dependent:
            potential.value = self.target.compute_potential(self.update_gradient(walker))
        squared_deltas = Local(len(self.coordinates))
        squared_deltas.fill_elements(0.0)
        for _ in repeat(count):
            if self.target.is_time_dependent:
                potential.value = self.target.compute_potential(self.update_gradient(walker))
            current = self.compute_quantities(list(walker.position))
            step = self.tuner.draw_step(current, random)
            self.refresh_velocities(walker, step.size, random)
            penalty, counts = (
                Local.from_value(step.compute_penalty(current)),
                [Local.from_value(0.0) for _ in range(3)],
            )
            for _ in repeat(self.steps_per_sweep // self.steps_per_test):
                outcomes = self._try_steps(walker, step, potential, penalty, random)
                for counter, outcome in zip(counts, outcomes, strict=True):
                    counter.value += outcome
            step.record_counts(self.steps_per_sweep, counts[0].value, counts[1].value, counts[2].value)
            # A velocity jump can reverse one coordinate at every step, and still be accepted.
            for coordinate in (
                iterate_coordinates(self.coordinates)
                if self.tuner.fixed_step is None or not self.is_gradient_cached
                else ()
            ):
                squared_deltas[coordinate.offset] += clip(
                    (walker.gradient[coordinate.offset] * self.compute_step_length(step.size, coordinate)) ** 2,
                    0.0,
                    _MAX_SQUARED_DELTA,
                )
            yield self.compute_quantities(list(walker.position))
        self.tuner.record_coordinate_sums(count, squared_deltas)

    def _try_steps(
        self, walker: PhasePoint, step: SweepStep, potential: Local, penalty: Local, random: RandomStreams
    ) -> list[Value]:
        """Integrate, then apply the Metropolis test. Return the counts of smooth steps, accepted steps and NaNs."""
        size, step_count = len(self.coordinates), float(self.steps_per_test)
        old_position, old_velocity, old_gradient = Local(size), Local(size), Local(size)
        for saved, current in (
            (old_position, walker.position),
            (old_velocity, walker.velocity),
            (old_gradient, walker.gradient),
        ):
            saved.copy_from(current)
        walker.work.value, walker.is_valid.value, walker.reversal_count.value = 0.0, True, 0.0
        new_potential, new_penalty, has_nan = Local(), Local(), Local.from_value(False, Kind.BOOL)

        def evaluate_proposal(proposed: Quantities) -> None:
            new_potential.value, new_penalty.value = (
                self.target.compute_potential(proposed),
                step.compute_penalty(proposed),
            )
            # With a large work, a NaN indicates a diverged step rather than an undefined energy.
            has_nan.value |= is_nan(proposed["energy"]) & walker.is_valid.value & (abs(walker.work.value) < _MAX_WORK)

        for _ in repeat(self.steps_per_test):
            self.integrate_step(walker, step.size, random, evaluate_proposal)
        if not self.is_gradient_cached:
            evaluate_proposal(self.compute_quantities(list(walker.position)))
        margin = random.draw_exponential() - (new_potential.value - potential.value) - walker.work.value
        accepted = walker.is_valid.value & (new_penalty.value - penalty.value < margin)
        for i in each(size):
            walker.position[i] = where(accepted, walker.position[i], old_position[i])
            walker.velocity[i] = where(accepted, walker.velocity[i], -old_velocity[i])
            if self.is_gradient_cached:
                walker.gradient[i] = where(accepted, walker.gradient[i], old_gradient[i])
        potential.value = where(accepted, new_potential.value, potential.value)
        penalty.value = where(accepted, new_penalty.value, penalty.value)
        smooth_count = where(walker.is_valid.value & (margin > 0), step_count - walker.reversal_count.value, 0.0)
        return [smooth_count, where(accepted, step_count, 0.0), where(has_nan.value, 1.0, 0.0)]


def is_nan(value: Value) -> Value:
    return value != value
