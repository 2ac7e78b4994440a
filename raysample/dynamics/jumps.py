"""Velocity-jump processes as fixed steps of drift, bounce and drift, so that walkers stay in lock-step.

The scheme and its Metropolis test are those of Bertazzi, Dobson and Monmarché, "Piecewise deterministic sampling
with splitting schemes".
"""

from abc import abstractmethod

from raysample.dynamics.base import Target
from raysample.dynamics.continuous import FrictionSettings, KineticDynamics, PhasePoint, QuantitiesCallback
from raysample.lanes import Local, RandomStreams, Value
from raysample.space.coordinates import iterate_coordinates

_DEFAULT_REFRESH_RATE = 0.1  # per step


class VelocityJump(KineticDynamics):
    is_gradient_cached = False

    def __init__(self, settings: FrictionSettings, target: Target, target_acceptance: float) -> None:
        # Without jitter, a zig-zag walker would be confined to a lattice with the spacing of its step.
        super().__init__(settings, target, target_acceptance, error_order=1.5, jitter=True)

    def compute_refresh_rate(self, step: Value) -> Value:
        """Return the expected number of velocity refreshments in a sweep."""
        return self.steps_per_sweep * self.compute_damping(step, _DEFAULT_REFRESH_RATE)

    @abstractmethod
    def reflect_velocity(self, walker: PhasePoint, deltas: Local, random: RandomStreams) -> None:
        """Reflect the velocity, given `deltas`, each coordinate's change in potential over a step at unit velocity.

        The predicted change in potential of the unreflected components is subtracted from `walker.work`.
        """

    def _drift_half_step(self, walker: PhasePoint, step: Value) -> None:
        for coordinate in iterate_coordinates(self.coordinates):
            velocity = walker.velocity[coordinate.offset]
            walker.move_coordinate(coordinate, self.compute_step_length(0.5 * step, coordinate) * velocity, velocity)

    def integrate_step(
        self, walker: PhasePoint, step: Value, random: RandomStreams, on_step: QuantitiesCallback
    ) -> None:
        self._drift_half_step(walker, step)
        self.update_gradient(walker)
        deltas = Local(len(self.coordinates))
        for coordinate in iterate_coordinates(self.coordinates):
            deltas[coordinate.offset] = walker.gradient[coordinate.offset] * self.compute_step_length(step, coordinate)
        self.reflect_velocity(walker, deltas, random)
        self._drift_half_step(walker, step)
