"""The interfaces of a dynamics and of the target distribution that it samples."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.lanes import RandomStreams, Value, as_value
from raysample.models.base import Model
from raysample.space.coordinates import Coordinate
from raysample.space.expressions import COORDINATES_KEY, Quantities
from raysample.space.settings import Positive, Settings
from raysample.space.variables import Variable


class AdaptiveComponent:
    """A kernel component whose parameters are fitted to the walkers' tallies.

    Its kernel code reads the tables from `build_tables` and adds to sums. An actor reduces those to accumulators, which
    are additive across actors. From these the server refits the component's entries in the bias. Accumulators named
    `log_*` hold logarithms.
    """

    def create_initial_bias(self) -> Arrays:
        return {}

    def build_tables(self, bias: Arrays) -> Arrays:
        return {}

    def get_sum_row_counts(self) -> dict[str, int]:
        """Return the number of rows in each of the component's kernel sums."""
        return {}

    def reduce_sums(self, sums: Arrays, bias: Arrays) -> Arrays:
        """Reduce `sums`, tallied under `bias`, to accumulators that need no `bias` and share no memory with `sums`."""
        return {}

    def refit_bias(self, bias: Arrays, sums_since_refit: Arrays, weighted_sums: Arrays) -> Arrays:
        """Return updated bias entries. `weighted_sums` covers the entire run, with less weight on early samples."""
        return {}

    def check_totals(self, totals: Arrays) -> None:
        """Raise a RunError if `totals`, the accumulators of the late blocks, show that the run cannot succeed."""

    def estimate_systematic_error(self, totals: Arrays) -> float:
        """Return the free-energy error, in kT, that is common to all walkers that contributed to `totals`."""
        return 0.0

    def compute_metrics(self, totals: Arrays) -> dict[str, float]:
        """Return the metrics to include in the history and the status."""
        return {}


class Target(AdaptiveComponent, ABC):
    """The distribution to sample: exp(-potential) over a model's states and any coordinates that a method adds."""

    model: Model
    temperature: float  # kT
    target_error = 0.0  # of its free energies, in kT; zero if it has none
    extra_coordinates: Mapping[str, Coordinate] = {}
    step_variable: Variable | None = None  # a CV along which the best step varies widely
    is_time_dependent = False  # whether a tally may change a walker's potential, which prevents caching it
    uses_potential_table = True  # whether tabulating the potential at each energy level is faster overall

    @abstractmethod
    def compute_potential(self, quantities: Quantities) -> Value:
        """Return the potential in kT, including the bias."""

    def get_thermal_scale(self) -> Value:
        """Kernel code: return sqrt(current kT / `temperature`), the factor by which steps are scaled."""
        return as_value(1.0)

    def initialize_extra_coordinates(self, positions: Array) -> list[Array]:
        """Return the initial values of each extra coordinate, for walkers that start at `positions`."""
        return []

    def extend_quantities(self, quantities: Quantities, x: Sequence[Value]) -> Quantities:
        """Add the method's extra coordinates to the model's `quantities`. `x` holds every coordinate."""
        model_size = len(x) - len(self.extra_coordinates)
        extra: dict[str, Any] = dict(zip(self.extra_coordinates, x[model_size:], strict=True))
        return ChainMap(extra | {COORDINATES_KEY: x[:model_size]}, cast(dict[str, Any], quantities))


class Dynamics(ABC):
    steps_per_sweep: int  # walkers are tallied once per sweep
    tuner: AdaptiveComponent
    fixed_step: float | None = None  # the step size, if the dynamics never tunes it

    @abstractmethod
    def create_initial_state(self, walker_count: int, rng: np.random.Generator) -> Arrays:
        """Return the state arrays, with one row for each walker."""

    @abstractmethod
    def record_sweeps(self, count: Value, random: RandomStreams) -> Iterator[Quantities]:
        """Record the kernel's loop over `count` sweeps, and yield the quantities at the end of a sweep."""


class DynamicsSettings(Settings):
    kind: str
    temperature: Positive | None = None
    step: Positive | None = None

    @abstractmethod
    def build_dynamics(self, target: Target) -> Dynamics: ...
