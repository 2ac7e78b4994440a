"""Glauber's dynamics (Munakata and Oyama, eqs. 28 and 29): a spin takes each sign with its Boltzmann probability."""

import numpy as np

from raysample.arrays import Array
from raysample.dynamics.base import Dynamics, DynamicsSettings, Target
from raysample.dynamics.metropolis import DiscreteMetropolis
from raysample.errors import InputError
from raysample.lanes import RandomStreams, Value, exp
from raysample.models.base import DiscreteModel


class GlauberSettings(DynamicsSettings):
    def build_dynamics(self, target: Target) -> Dynamics:
        if not isinstance(target.model, DiscreteModel):
            raise InputError("dynamics.kind: 'glauber' needs a discrete model, such as 'ising'; use 'metropolis'")
        return Glauber(self, target, target.model)


class Glauber(DiscreteMetropolis):
    """A proposal is accepted with probability 1 / (1 + exp(delta)), which for a spin flip is eq. (29)."""

    @staticmethod
    def compute_acceptance(delta: Array) -> Array:
        return np.asarray(np.exp(-np.logaddexp(0.0, delta)))

    @staticmethod
    def is_accepted(delta: Value, random: RandomStreams) -> Value:
        return random.draw_uniform() * (1.0 + exp(delta)) <= 1.0
