"""Overdamped Langevin dynamics, dx = -∇V dt / (m γ) + sqrt(2 kT dt / (m γ)) ξ, with a Metropolis test (MALA).

That step is a leapfrog step of length sqrt(2 dt / γ) from a resampled velocity, which stays exact at boundaries.
"""

import math

from raysample.dynamics.base import Target
from raysample.dynamics.continuous import FrictionSettings, PhasePoint
from raysample.dynamics.langevin import Langevin
from raysample.lanes import Value


class OverdampedSettings(FrictionSettings):
    def build_dynamics(self, target: Target) -> Overdamped:
        return Overdamped(self, target, target_acceptance=0.6, error_order=2.5)


class Overdamped(Langevin):
    steps_per_test = 1

    def get_fixed_step(self, settings: FrictionSettings) -> float | None:
        return settings.step and math.sqrt(2 * settings.step / (settings.friction or 1.0))

    def get_initial_velocity(self, walker: PhasePoint, noise: Value, i: Value | int) -> Value:
        return noise

    def apply_thermostat(self, velocity: Value, step: Value, noise: Value) -> Value:
        return velocity
