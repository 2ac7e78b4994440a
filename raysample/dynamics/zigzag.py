"""The zig-zag process: each coordinate moves at its thermal speed, and reverses at its rate of potential increase."""

import numpy as np

from raysample.arrays import Arrays
from raysample.dynamics.base import Target
from raysample.dynamics.continuous import FrictionSettings, PhasePoint
from raysample.dynamics.jumps import VelocityJump
from raysample.lanes import Local, RandomStreams, Value, each, exp, where


class ZigzagSettings(FrictionSettings):
    def build_dynamics(self, target: Target) -> Zigzag:
        return Zigzag(self, target, target_acceptance=0.65)


class Zigzag(VelocityJump):
    def create_initial_state(self, walker_count: int, rng: np.random.Generator) -> Arrays:
        state = super().create_initial_state(walker_count, rng)
        return state | {"velocity": np.copysign(1.0, state["velocity"])}

    def refresh_velocities(self, walker: PhasePoint, step: Value, random: RandomStreams) -> None:
        probability = 0.5 - 0.5 * exp(-self.compute_refresh_rate(step))
        for i in each(len(self.coordinates)):
            walker.velocity[i] = where(random.draw_uniform() < probability, -walker.velocity[i], walker.velocity[i])

    def reflect_velocity(self, walker: PhasePoint, deltas: Local, random: RandomStreams) -> None:
        for i in each(len(self.coordinates)):
            v = walker.velocity[i]
            delta = v * deltas[i]
            is_reversed = delta > random.draw_exponential()
            walker.velocity[i] = where(is_reversed, -v, v)
            walker.work.value -= where(is_reversed, 0.0, delta)
            walker.reversal_count.value += where(is_reversed, 1 / len(self.coordinates), 0.0)
