"""The dynamics of a walker, one module for each kind. Each samples its target exactly at any step size."""

from raysample.dynamics.base import DynamicsSettings
from raysample.dynamics.bouncy import BouncySettings
from raysample.dynamics.glauber import GlauberSettings
from raysample.dynamics.langevin import LangevinSettings
from raysample.dynamics.metropolis import MetropolisSettings
from raysample.dynamics.overdamped import OverdampedSettings
from raysample.dynamics.zigzag import ZigzagSettings

DYNAMICS: dict[str, type[DynamicsSettings]] = {
    "bouncy": BouncySettings,
    "glauber": GlauberSettings,
    "langevin": LangevinSettings,
    "metropolis": MetropolisSettings,
    "overdamped": OverdampedSettings,
    "zigzag": ZigzagSettings,
}
