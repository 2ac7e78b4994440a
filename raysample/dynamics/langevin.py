"""Kinetic Langevin dynamics by the BAOAB splitting (Leimkuhler and Matthews), with a Metropolis test."""

from raysample.dynamics.base import Dynamics, Target
from raysample.dynamics.continuous import FrictionSettings, KineticDynamics, PhasePoint, QuantitiesCallback
from raysample.dynamics.molecular import MolecularDynamics
from raysample.lanes import RandomStreams, Value, exp, sqrt
from raysample.models.molecule import Molecule
from raysample.space.coordinates import iterate_coordinates

_DEFAULT_DAMPING = 0.1  # the velocity correlation time is then about the time between rejections


class LangevinSettings(FrictionSettings):
    def build_dynamics(self, target: Target) -> Dynamics:
        if isinstance(target.model, Molecule):
            return MolecularDynamics(self, target, target.model)
        return Langevin(self, target, target_acceptance=0.8, error_order=2)


class Langevin(KineticDynamics):
    def get_initial_velocity(self, walker: PhasePoint, noise: Value, i: Value | int) -> Value:
        """Return the velocity with which coordinate `i` starts its step."""
        return walker.velocity[i]

    def apply_thermostat(self, velocity: Value, step: Value, noise: Value) -> Value:
        """Apply the O step of BAOAB, between the two half drifts."""
        decay = exp(-self.compute_damping(step, _DEFAULT_DAMPING))
        return decay * velocity + sqrt(1.0 - decay * decay) * noise

    def integrate_step(
        self, walker: PhasePoint, step: Value, random: RandomStreams, on_step: QuantitiesCallback
    ) -> None:
        # The work is the kinetic energy that the kicks add. Energy from the thermostat is heat, not integration error.
        noise, half_step = random.draw_normals(len(self.coordinates)), 0.5 * step
        for coordinate in iterate_coordinates(self.coordinates):
            i, length = coordinate.offset, self.compute_step_length(half_step, coordinate)
            initial = self.get_initial_velocity(walker, noise[i], i)
            kicked = initial - length * walker.gradient[i]
            walker.work.value += 0.5 * (kicked - initial) * (kicked + initial)
            # The noise is symmetric, so one boundary reflection suffices for both half drifts.
            thermalized = self.apply_thermostat(kicked, step, noise[i])
            walker.move_coordinate(coordinate, length * (kicked + thermalized), thermalized)
        on_step(self.update_gradient(walker))
        for coordinate in iterate_coordinates(self.coordinates):
            i, initial = coordinate.offset, walker.velocity[coordinate.offset]
            walker.velocity[i] = kicked = initial - self.compute_step_length(half_step, coordinate) * walker.gradient[i]
            walker.work.value += 0.5 * (kicked - initial) * (kicked + initial)
