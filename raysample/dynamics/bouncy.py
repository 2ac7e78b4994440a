"""The bouncy particle sampler: linear motion, reflected off contours at the rate at which the potential increases."""

from raysample.dynamics.base import Target
from raysample.dynamics.continuous import FrictionSettings, PhasePoint
from raysample.dynamics.jumps import VelocityJump
from raysample.lanes import Local, RandomStreams, Value, each, where


class BouncySettings(FrictionSettings):
    def build_dynamics(self, target: Target) -> Bouncy:
        return Bouncy(self, target, target_acceptance=0.55)


class Bouncy(VelocityJump):
    def refresh_velocities(self, walker: PhasePoint, step: Value, random: RandomStreams) -> None:
        is_refreshed, noise = (
            random.draw_exponential() < self.compute_refresh_rate(step),
            random.draw_normals(len(self.coordinates)),
        )
        for i in each(len(self.coordinates)):
            walker.velocity[i] = where(is_refreshed, noise[i], walker.velocity[i])

    def reflect_velocity(self, walker: PhasePoint, deltas: Local, random: RandomStreams) -> None:
        delta, squared_norm = Local.from_value(0.0), Local.from_value(0.0)
        for i in each(len(self.coordinates)):
            delta.value += walker.velocity[i] * deltas[i]
            squared_norm.value += deltas[i] ** 2
        is_reflected = delta.value > random.draw_exponential()
        reflection_scale = where(is_reflected, 2.0 * delta.value / squared_norm.value, 0.0)
        for i in each(len(self.coordinates)):
            walker.velocity[i] -= reflection_scale * deltas[i]
        walker.work.value -= where(is_reflected, 0.0, delta.value)
        walker.reversal_count.value += where(is_reflected, 1.0, 0.0)
