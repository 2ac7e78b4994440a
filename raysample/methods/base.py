"""The inputs of a method, and the interface that it implements for the service."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

from raysample.arrays import Array, Arrays
from raysample.dynamics.base import Target
from raysample.errors import InputError
from raysample.lanes import RandomStreams, Value
from raysample.methods.initial_bias import InitialBias
from raysample.models.base import ContinuousModel, Model
from raysample.space.expressions import Expression, Quantities
from raysample.space.grid import Grid
from raysample.space.settings import Settings
from raysample.space.variables import Variable
from raysample.statistics.estimate import Estimate
from raysample.statistics.samples import Replicates

LARGE_WALKER_COUNT = 4096  # walkers per actor
MAX_GROUP_COUNT = 32  # groups of independent walkers, from which the jackknife computes errors


class Budget(NamedTuple):
    max_steps: int | None = None
    max_seconds: float | None = None
    is_deterministic: bool = False  # if true, results must not depend on wall-clock time


@dataclass(frozen=True)
class SystemSpec:
    """A model, with the CVs and observables to compute and the conditions of the run."""

    model: Model
    variables: Sequence[Variable]
    observables: dict[str, Expression]
    temperature: float | None  # kT
    files: Mapping[str, str] = field(default_factory=dict)
    budget: Budget = field(default_factory=Budget)
    boltzmann: float = 1.0  # kT per unit of the temperatures in the config and the results
    target_error: float = 0.0  # `stop.error`, or zero

    @property
    def biased_variables(self) -> list[Variable]:
        return [variable for variable in self.variables if variable.is_biased]

    def require_continuous_model(self, method_kind: str) -> ContinuousModel:
        if not isinstance(self.model, ContinuousModel):
            raise InputError(
                f"method.kind: {method_kind!r} needs continuous coordinates; use 'entropic' for a discrete model"
            )
        return self.model

    def require_temperature(self, method_kind: str) -> float:
        if self.temperature is None:
            raise InputError(
                f"dynamics.temperature: the method {method_kind!r} needs it, as kT or, for a molecule, in kelvin"
            )
        return self.temperature


class SecondaryError(NamedTuple):
    """The error of a secondary result. It must not exceed `tolerance_factor` times `stop.error`."""

    name: str
    error: float
    tolerance_factor: float


class Method(Target):
    """Tallies walkers in independent groups. Each group has `row_count` rows of `columns`; row 0 is discarded."""

    description: str
    row_count: int
    columns: list[str]
    record_columns: Sequence[str] = ()  # the columns that the kernel writes to each walker's "record" buffer
    initial_chunk_steps = 256  # steps per walker
    max_refit_delay_ratio = 20.0  # the delay between refits after equilibration, divided by their duration
    records_per_tally = 512
    tally_interval = 1  # one sweep in this many is tallied; a power of two
    is_synchronous = False  # whether a walker waits for the newest bias after each chunk
    stop_condition: str | None = None  # a description of the method's stop condition, if it has one

    def create_walker_state(self, walker_count: int) -> Arrays:
        """Return the per-walker buffers that the method's kernel code uses."""
        return {}

    @abstractmethod
    def tally_sweeps(self, sweeps: Iterator[Quantities], group: Value, random: RandomStreams) -> None:
        """Kernel code: run `sweeps` and add each sample to the "grouped" sums, unless `group` is negative."""

    def adapt_to_many_walkers(self) -> Self:
        """Return the variant for a GPU with at least `LARGE_WALKER_COUNT` walkers. Its sums have the same meaning."""
        return self

    def reduce_records(self, records: Array) -> Arrays:
        """Reduce `records`, rows of `record_columns` and coordinates in the kernel's precision, to an accumulator."""
        return {"list_states": records}

    def get_effective_model(self, bias: Arrays) -> Model:
        """Return the model that the walkers sample under `bias`."""
        return self.model


class EquilibriumMethod(Method):
    """A method that samples in equilibrium until its estimate meets the error target and the convergence checks."""

    observables: Mapping[str, Expression]
    mixing_observables: Sequence[str] = ()  # the names of the rows of the "memory" accumulator
    chunk_growth_fraction = 0.2  # the next round of chunks may add this fraction of the steps so far
    max_new_bin_fraction = 0.0  # the relative growth of `count_explored_bins` allowed in an equilibrated run
    can_fill_gaps = True  # whether more sampling is likely to resolve `get_incomplete_reason`

    def attach_bias(self, estimate: Estimate, bias: Arrays) -> Estimate:
        """Return `estimate` with the fields that depend on the latest `bias`."""
        return estimate

    def compute_secondary_errors(self, estimate: Estimate, window: float) -> list[SecondaryError]:
        return []

    def compute_bias_metrics(self, bias: Arrays) -> dict[str, float]:
        return {}

    @abstractmethod
    def count_explored_bins(self, bias: Arrays, time_weighted_sums: Arrays) -> int:
        """Count the bins that `bias` makes accessible. While the count grows, the walkers are not in equilibrium."""

    def is_large_bias_update(self, bias: Arrays) -> bool:
        """Return whether `bias` differs so much from the previous bias that their samples must not be combined."""
        return False

    def import_initial_bias(self, load_initial_bias: Callable[[Grid], InitialBias]) -> Arrays:
        """Return the entries of the initial bias that `run.start_from` overrides."""
        raise InputError("only 'abf' and 'entropic' can start from an earlier bias")

    def get_incomplete_reason(self, estimate: Estimate, totals: Arrays) -> str | None:
        """Return the reason why `estimate` is incomplete regardless of its error, or None."""
        return None

    def describe_missing_evidence(self, replicates: Replicates) -> str | None:
        """Describe a failed convergence check that requires the samples of each group, or return None."""
        return None

    def get_failure_reason(self, totals: Arrays) -> str:
        """Return a known reason why walkers may fail to cross the grid, or an empty string."""
        return ""

    @abstractmethod
    def compute_estimate(self, replicates: Replicates) -> Estimate: ...


class MethodSettings(Settings):
    kind: str
    uses_error_target: ClassVar[bool] = True
    is_canonical: ClassVar[bool] = True  # whether walkers sample at `dynamics.temperature`

    def get_input_files(self) -> list[str]:
        """Return the paths of the files that `build_method` reads. Their text is stored with the config."""
        return []

    @abstractmethod
    def build_method(self, system_spec: SystemSpec) -> Method: ...
